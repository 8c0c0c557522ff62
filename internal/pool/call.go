package pool

import (
	"slices"
	"time"
	"unsafe"

	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Call is one request to a backend. Its sender embeds it, so sending allocates
// nothing, and may reuse it once To has been told the outcome.
type Call struct {
	// Prelude is how many replies to drop before the one that counts.
	Prelude int
	// To hears the outcome exactly once, and never from within Send.
	To Receiver
	// Account pays for a reply that arrives in pieces. Without one, a reply may
	// be as large as Options.MaxReplySize.
	Account Account
	// Lookup has the reply counted as hits and misses.
	Lookup bool

	kept     bool // Detour is in use
	marked   bool // it ends a batch, so a mark's answer follows its reply
	spilled  bool // spill is in use
	queuedAt time.Duration
	next     *Call

	// Exchange says what reply to expect, and afterwards what it held.
	Exchange protocol.Exchange
	Detour   Detour

	spill unfinished // a large reply, while it waits for a mark
}

const (
	// PlainCallSize is the bytes at the front of a Call that a single reply uses.
	PlainCallSize = unsafe.Offsetof(Call{}.Exchange) + unsafe.Offsetof(protocol.Exchange{}.Head)
	// senderLead is the bytes before a Call in which its sender does best to keep
	// what Receive uses: they are fetched with it.
	senderLead = 128
)

// Receiver hears how a call ended.
type Receiver interface {
	Receive(reply Reply)
}

// Account limits the memory held for one client.
type Account interface {
	// Charge asks to hold more bytes. After a refusal the reply is read and
	// dropped, so that the shared connection never waits on one client.
	Charge(bytes int) bool
	// Refund returns what was charged.
	Refund(bytes int)
}

// Reply is the outcome of a call. It is valid only during Receive.
type Reply struct {
	// Err is set when there is no reply. An error reply from the backend is a
	// reply, which the call's Exchange marks as Failed.
	Err *Error

	earlier *buffer.Queue // pieces that came in earlier reads, if any
	last    []byte
}

// NewReply wraps an outcome that did not come straight from a backend.
func NewReply(reply []byte, err *Error) Reply { return Reply{Err: err, last: reply} }

// Bytes returns the reply in one piece.
func (r Reply) Bytes() []byte {
	if r.earlier == nil {
		return r.last
	}
	return append(r.earlier.AppendTo(make([]byte, 0, r.Len())), r.last...)
}

// Join is Bytes, with *buffer as the room for a reply that came in pieces.
func (r Reply) Join(buffer *[]byte) []byte {
	if r.earlier == nil {
		return r.last
	}
	*buffer = append(r.earlier.AppendTo(slices.Grow((*buffer)[:0], r.Len())), r.last...)
	return *buffer
}

// Len is the size of the reply.
func (r Reply) Len() int {
	if r.earlier == nil {
		return len(r.last)
	}
	return r.earlier.Len() + len(r.last)
}

// MoveTo puts the reply at the end of a queue, using it up.
func (r Reply) MoveTo(queue *buffer.Queue) {
	if r.earlier != nil {
		queue.Move(r.earlier, r.earlier.Len())
	}
	queue.Append(r.last)
}

// callQueue is a FIFO of calls, linked through the calls themselves.
type callQueue struct {
	head, tail *Call
	length     int
	unmarked   int    // calls at the end that no mark follows yet
	marks      uint64 // made so far
}

func (q *callQueue) push(call *Call) {
	if q.tail == nil {
		q.head = call
	} else {
		q.tail.next = call
	}
	q.tail = call
	q.length++
}

func (q *callQueue) pop() *Call {
	call := q.head
	q.head, call.next = call.next, nil
	if q.head == nil {
		q.tail = nil
	}
	q.length--
	return call
}
