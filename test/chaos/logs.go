package chaos

import (
	"strings"

	"github.com/cacheproxy/cacheproxy/test/history"
)

// An appendLog is the history of one log, indexed for judging its reads.
type appendLog struct {
	appends, losses, lapses []*op
	byValue                 map[string]*op
}

func checkLog(ops []op) (violations []history.Violation) {
	l := appendLog{ofKind(ops, history.Write), ofKind(ops, history.Loss), ofKind(ops, history.Lapse), map[string]*op{}}
	for _, a := range l.appends {
		l.byValue[a.Value] = a
	}
	for _, read := range ofKind(ops, history.Read) {
		if anomaly, culprit := l.judge(read); anomaly != "" {
			v := history.Violation{Anomaly: anomaly, Read: &read.Op}
			if culprit != nil {
				v.Evidence = []*history.Op{&culprit.Op}
			}
			violations = append(violations, v)
		}
	}
	return violations
}

// judge wants every entry once, where its reply said it was, and none missing
// that was acknowledged. Only the last of these has excuses.
func (l *appendLog) judge(read *op) (history.Anomaly, *op) {
	present, lastTurn, length := map[*op]bool{}, map[int64]int{}, 0
	for entry := range strings.SplitAfterSeq(read.Value, ";") {
		if entry == "" {
			break
		}
		length += len(entry)
		a := l.byValue[entry]
		switch {
		case a == nil || a.Start > read.End:
			return history.Unwritten, a
		case present[a] || !a.Failed && strings.Contains(read.Value[length-1:], ";"+entry):
			return doubled, a
		case a.Failed:
		case a.length != length:
			return wrongReply, a
		case a.turn < lastTurn[a.pipeline], a.pipeline == read.pipeline && a.turn > read.turn:
			return outOfOrder, a
		default:
			lastTurn[a.pipeline] = a.turn
		}
		present[a] = true
	}
	if anyOverlaps(l.lapses, read.Start, read.End) {
		return "", nil
	}
	for _, a := range l.appends {
		precedes := a.End < read.Start || a.pipeline == read.pipeline && a.turn < read.turn && a.End <= read.End
		if precedes && !a.Failed && !present[a] && !anyOverlaps(l.losses, a.Start, read.End) {
			return lost, a
		}
	}
	return "", nil
}
