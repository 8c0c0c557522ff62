package chaos

import (
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/test/history"
)

// An appendLog is the history of one log, indexed for judging its reads.
type appendLog struct {
	appends, losses []*op
	byValue         map[string]*op
}

func checkLog(ops []op) (violations []history.Violation) {
	l := appendLog{ofKind(ops, history.Write), ofKind(ops, history.Loss), map[string]*op{}}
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

// judge wants every entry once, in order and where a Redis reply said it was, and
// none missing that was acknowledged. Only the last of these has excuses.
func (l *appendLog) judge(read *op) (history.Anomaly, *op) {
	present, lastTurn, length := map[*op]bool{}, map[int64]int{}, 0
	var lastStart time.Duration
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
		case a.length != 0 && a.length != length:
			return wrongReply, a
		case a.End < lastStart, a.turn < lastTurn[a.pipeline], a.pipeline == read.pipeline && a.turn > read.turn:
			return outOfOrder, a
		default:
			lastTurn[a.pipeline], lastStart = a.turn, max(lastStart, a.Start)
		}
		present[a] = true
	}
	for _, a := range l.appends {
		precedes := a.End < read.Start || a.pipeline == read.pipeline && a.turn < read.turn
		if precedes && !a.Failed && !present[a] && !anyOverlaps(l.losses, a.Start, read.End) {
			return lost, a
		}
	}
	return "", nil
}
