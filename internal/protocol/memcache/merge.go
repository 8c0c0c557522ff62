package memcache

import (
	"bytes"
	"math"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Merger implements protocol.Merger. A write that shows its CAS token is never merged,
// since only the server can make one. Nor is decr, whose sum hides where it met zero.
type Merger struct{}

// The forms of a reply.
const (
	classicForm = iota
	metaForm
	metaValueForm
)

// Describe implements protocol.Merger.
func (Merger) Describe(req *protocol.Request, hidden bool) protocol.Change {
	switch args := req.Args; req.Command.Name {
	case "get":
		return protocol.Change{Kind: protocol.Fetches}
	case "gets":
		return protocol.Change{Kind: protocol.Inspects}
	case "delete":
		return protocol.Change{Kind: protocol.Removes}
	case "set":
		flags, ok := parsePlain(args[2], math.MaxUint32)
		if _, lives := parsePlain(args[3], MaxRelativeExptime); ok && lives {
			return replacement(req, classicForm, flags)
		}
	case "incr":
		if delta, ok := parseDelta(args[2]); ok {
			return protocol.Change{Kind: protocol.Counts, Delta: delta}
		}
	case "ms":
		return describeMetaSet(req, hidden)
	case "ma":
		return describeMetaCount(req, hidden)
	}
	return protocol.Change{}
}

func parseDelta(word []byte) (int64, bool) {
	delta, ok := parsePlain(word, math.MaxInt64)
	return int64(delta), ok && protocol.IsSummable(int64(delta))
}

func replacement(req *protocol.Request, form uint8, flags uint64) protocol.Change {
	return protocol.Change{Kind: protocol.Replaces, Form: form, From: bytes.IndexByte(req.Wire, '\n') + 1, To: len(req.Wire), Flags: uint32(flags)}
}

func describeMetaSet(req *protocol.Request, hidden bool) protocol.Change {
	var clientFlags uint64
	for _, flag := range MetaFlags(req.Args) {
		ok := false
		switch flag[0] {
		case 'F':
			clientFlags, ok = parsePlain(flag[1:], math.MaxUint32)
		case 'T':
			_, ok = parsePlain(flag[1:], MaxRelativeExptime)
		case 'M':
			ok = flag[1] == 'S'
		case 'c':
			ok = hidden
		case 'q', cacheTTLFlag[0]:
			ok = true
		}
		if !ok {
			return protocol.Change{}
		}
	}
	return replacement(req, metaForm, clientFlags)
}

// describeMetaCount retries, since the sum is an incr, which creates no missing key.
func describeMetaCount(req *protocol.Request, hidden bool) protocol.Change {
	change := protocol.Change{Kind: protocol.Counts, Form: metaForm, Delta: 1, Retries: true}
	for _, flag := range MetaFlags(req.Args) {
		ok := false
		switch flag[0] {
		case 'D':
			change.Delta, ok = parseDelta(flag[1:])
		case 'v':
			change.Form, ok = metaValueForm, true
		case 'M':
			ok = flag[1] == 'I' || flag[1] == '+'
		case 'c':
			ok = hidden
		case 'q', 'N', 'J':
			ok = true
		}
		if !ok {
			return protocol.Change{}
		}
	}
	return change
}

// AppendSum implements protocol.Merger.
func (Merger) AppendSum(dst, key []byte, _ *protocol.Change, sum int64) []byte {
	return append(appendUnsigned(appendWord(append(dst, "incr"...), key), uint64(sum)), crlf...)
}

// Total implements protocol.Merger.
func (Merger) Total(reply []byte) (uint64, bool) {
	total, _, ok := parseDigits(reply)
	return total, ok
}

var (
	replyDone     = []byte("HD\r\n")
	replyStored   = []byte("STORED\r\n")
	replyDeleted  = []byte("DELETED\r\n")
	replyNotFound = []byte("NOT_FOUND\r\n")
)

// Counted implements protocol.Merger.
func (Merger) Counted(room *[]byte, change *protocol.Change, total uint64) []byte {
	if change.Form == metaForm {
		return replyDone
	}
	var space [maxPlainLength]byte
	reply, digits := (*room)[:0], strconv.AppendUint(space[:0], total, 10)
	if change.Form == metaValueForm {
		reply = append(appendUnsigned(append(reply, "VA"...), uint64(len(digits))), crlf...)
	}
	*room = append(append(reply, digits...), crlf...)
	return *room
}

// Replaced implements protocol.Merger.
func (Merger) Replaced(change *protocol.Change) []byte {
	if change.Form == classicForm {
		return replyStored
	}
	return replyDone
}

// Removed implements protocol.Merger.
func (Merger) Removed(found bool) []byte {
	if found {
		return replyDeleted
	}
	return replyNotFound
}

// Fetched implements protocol.Merger.
func (Merger) Fetched(room *[]byte, key, wire []byte, replacement *protocol.Change) []byte {
	item := MetaItem{Found: true, Flags: uint64(replacement.Flags), Value: wire[replacement.From : replacement.To-len(crlf)]}
	*room = item.AppendRetrieval((*room)[:0], key, false)
	return *room
}

// Missed implements protocol.Merger.
func (Merger) Missed(bool) []byte { return replyEnd }

// FetchedTotal has no use here: an incr shows neither the item's flags nor its padding.
func (Merger) FetchedTotal(*[]byte, uint64) []byte { return nil }

// Semantics implements protocol.Merger.
func (Merger) Semantics() protocol.Semantics {
	return protocol.Semantics{RefusalRemoves: true, Refusals: []string{"SERVER_ERROR out of memory storing object", string(replyTooLarge)}}
}

// Probes implements protocol.Merger. A set that is too large for the server must
// not pass for stored, nor fail smaller ones.
func (Merger) Probes() [][]protocol.Probe { return sizeProbes }

var sizeProbes = [][]protocol.Probe{{{Wire: []byte(ItemLimitRequest), Shape: protocol.Statistics, Largest: largestSet}}}

func largestSet(settings []byte) int {
	return max(ItemLimit(settings), leastItemLimit) - itemOverhead - clientFlagsSize
}
