package resp

import (
	"bytes"
	"math"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Merger implements protocol.Merger.
type Merger struct{}

// Describe implements protocol.Merger. It leaves out whatever the server would refuse.
func (Merger) Describe(req *protocol.Request, _ bool) protocol.Change {
	switch args := req.Args; req.Command.Name {
	case "get":
		return protocol.Change{Kind: protocol.Fetches}
	case "del", "unlink":
		return protocol.Change{Kind: protocol.Removes}
	case "set":
		if len(args) == 3 || len(args) == 5 && (isWord(args[3], "ex") || isWord(args[3], "px")) && isLife(args[4]) {
			return replacement(req, 2)
		}
	case "setex", "psetex":
		if isLife(args[2]) {
			return replacement(req, 3)
		}
	case "incr":
		return count(1, true)
	case "decr":
		return count(-1, true)
	case "incrby":
		return count(parseInt(args[2]))
	case "decrby":
		delta, ok := parseInt(args[2])
		return count(-delta, ok)
	case "hincrby":
		change := count(parseInt(args[3]))
		change.InField, change.Field = true, args[2]
		return change
	}
	return protocol.Change{}
}

// count retries, since a sum may overflow where some of its parts would not.
func count(delta int64, ok bool) protocol.Change {
	if !ok || !protocol.IsSummable(delta) {
		return protocol.Change{}
	}
	return protocol.Change{Kind: protocol.Counts, Delta: delta, Retries: true}
}

// replacement finds the bulk string of an argument, which is also the reply to a GET.
func replacement(req *protocol.Request, value int) protocol.Change {
	from, to := 0, bytes.IndexByte(req.Wire, '\n')+1
	for _, arg := range req.Args[:value+1] {
		from = to
		to += bytes.IndexByte(req.Wire[from:], '\n') + 1 + len(arg) + len("\r\n")
	}
	return protocol.Change{Kind: protocol.Replaces, From: from, To: to}
}

// AppendSum implements protocol.Merger.
func (Merger) AppendSum(dst, key []byte, like *protocol.Change, sum int64) []byte {
	if like.InField {
		dst = AppendBulk(AppendBulk(AppendArray(dst, 4), "HINCRBY"), key, like.Field)
	} else {
		dst = AppendBulk(AppendBulk(AppendArray(dst, 3), "INCRBY"), key)
	}
	return appendBulkInt(dst, sum)
}

func appendBulkInt(dst []byte, n int64) []byte {
	var digits [len("-9223372036854775808")]byte
	return AppendBulk(dst, strconv.AppendInt(digits[:0], n, 10))
}

// Total implements protocol.Merger.
func (Merger) Total(reply []byte) (uint64, bool) {
	n, ok := Value(reply).Number()
	return uint64(n), ok && reply[0] == ':'
}

// Counted implements protocol.Merger.
func (Merger) Counted(room *[]byte, _ *protocol.Change, total uint64) []byte {
	*room = AppendInt((*room)[:0], int64(total))
	return *room
}

var (
	storedReply                = []byte(replyStored)
	removedReply, absentReply  = []byte(replyOne), []byte(replyZero)
	missedReply2, missedReply3 = Version(2).Null(nil), Version(3).Null(nil)
)

// Replaced implements protocol.Merger.
func (Merger) Replaced(*protocol.Change) []byte { return storedReply }

// Removed implements protocol.Merger.
func (Merger) Removed(found bool) []byte {
	if found {
		return removedReply
	}
	return absentReply
}

// Fetched implements protocol.Merger.
func (Merger) Fetched(_ *[]byte, _, wire []byte, replacement *protocol.Change) []byte {
	return wire[replacement.From:replacement.To]
}

// Missed implements protocol.Merger.
func (Merger) Missed(resp3 bool) []byte {
	if resp3 {
		return missedReply3
	}
	return missedReply2
}

// FetchedTotal implements protocol.Merger.
func (Merger) FetchedTotal(room *[]byte, total uint64) []byte {
	*room = appendBulkInt((*room)[:0], int64(total))
	return *room
}

// Semantics implements protocol.Merger.
func (Merger) Semantics() protocol.Semantics {
	return protocol.Semantics{FetchesTotals: true, Reconfigures: true}
}

// Probes implements protocol.Merger. A merged write sends one keyspace event in place
// of many. A hosted server may hide whether it sends any, but not whether anyone listens.
func (Merger) Probes() [][]protocol.Probe { return eventProbes }

var eventProbes = [][]protocol.Probe{
	{unless(sendsEvents, "CONFIG", "GET", "notify-keyspace-events")},
	{
		unless(func(v Value) bool { return v.Int() > 0 }, "PUBSUB", "NUMPAT"),
		unless(func(v Value) bool { return len(v.Items()) > 0 }, "PUBSUB", "CHANNELS", "__key*"),
	},
}

func unless(observed func(Value) bool, words ...string) protocol.Probe {
	return protocol.Probe{Wire: AppendCommand(nil, words...), Largest: func(reply []byte) int {
		if observed(reply) {
			return 0
		}
		return math.MaxInt32
	}}
}

func sendsEvents(setting Value) bool {
	// The two kinds of channel, then expiries, evictions and the types that are never merged.
	const harmless = "KE" + "xe" + "lsztd"
	words := setting.Words()
	return len(words) != 2 || strings.Trim(string(words[1]), harmless) != ""
}
