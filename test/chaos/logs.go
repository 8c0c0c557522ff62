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
	lastSeenBy      map[*op]*op
}

func checkLog(ops []op) (violations []history.Violation) {
	l := appendLog{ofKind(ops, history.Write), ofKind(ops, history.Loss), map[string]*op{}, map[*op]*op{}}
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
	entries := make([]*op, 0, len(l.appends))
	for entry := range strings.SplitAfterSeq(read.Value, ";") {
		if entry == "" {
			break
		}
		switch a := l.byValue[entry]; {
		case a == nil || a.Start > read.End:
			return history.Unwritten, a
		case l.lastSeenBy[a] == read:
			return doubled, a
		default:
			entries, l.lastSeenBy[a] = append(entries, a), read
		}
	}
	lastTurn, lastStart, length := make(map[int64]int, len(entries)), time.Duration(0), 0
	for _, a := range entries {
		switch length += len(a.Value); {
		case a.Failed:
		case a.length != 0 && a.length != length:
			return wrongReply, a
		case a.End < lastStart, a.turn < lastTurn[a.pipeline], a.pipeline == read.pipeline && a.turn > read.turn:
			return outOfOrder, a
		default:
			lastTurn[a.pipeline], lastStart = a.turn, max(lastStart, a.Start)
		}
	}
	for _, a := range l.appends {
		precedes := a.End < read.Start || a.pipeline == read.pipeline && a.turn < read.turn
		if precedes && !a.Failed && l.lastSeenBy[a] != read && !anyOverlaps(l.losses, a.Start, read.End) {
			return lost, a
		}
	}
	return "", nil
}
