package pool

import (
	"errors"

	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
	"github.com/cacheproxy/cacheproxy/internal/platform/prefetch"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A server that skips a reply, or adds one, shifts all that follow. So on a shared
// connection the calls of each write form a batch that ends with a mark, and their
// replies are handed over only when the mark's answer has come in its place. A
// lone call needs one too: what it reads may be a late surplus from the call before.
//
// A private connection, whose calls may block, has a mark only between two clients.

const (
	// maxBatch bounds the replies that wait for a mark.
	maxBatch = 32
	// smallReply is the size up to which waiting replies share one buffer.
	smallReply = 2 << 10
)

var errMiscounted = errors.New("it skipped a reply or sent one too many")

// batch holds the replies that wait for a mark.
type batch struct {
	answers []answer
	kept    int    // how many of them no longer borrow from the input
	small   []byte // what those hold in last

	fetched int // calls at the head of the queue that are in the cache already

	markDue bool   // all are here, and the mark's answer is next
	number  uint64 // of that mark
	echoes  bool   // the server has shown that it numbers its answers
}

type answer struct {
	call *Call
	last []byte // what the call's spill lacks of the reply
}

// unfinished is the earlier pieces of a reply that spans reads.
type unfinished struct {
	partial  buffer.Queue
	charged  int  // bytes of it that the call's account has paid for
	tooLarge bool // it is being dropped
}

// enqueue adds a call to a queue, and its request to that queue's output.
func (b *Backend) enqueue(calls *callQueue, out *buffer.Queue, call *Call, wire []byte) {
	if calls.unmarked == maxBatch || len(wire) >= largeWrite { // no reply should wait for an upload
		b.mark(calls, out)
	}
	call.marked = false
	calls.push(call)
	out.Append(wire)
	if !b.isPrivate() {
		calls.unmarked++
	}
}

// mark ends the open batch, if there is one.
func (b *Backend) mark(calls *callQueue, out *buffer.Queue) {
	if calls.unmarked == 0 {
		return
	}
	calls.tail.marked, calls.unmarked = true, 0
	b.appendMark(calls, out)
}

func (b *Backend) appendMark(calls *callQueue, out *buffer.Queue) {
	b.markWire = b.codec.AppendMark(b.markWire[:0], calls.marks)
	out.Append(b.markWire)
	calls.marks++
}

// ChangeHands keeps what a private connection may still say to its last client
// from the next one.
func (b *Backend) ChangeHands() {
	calls, out, l := &b.waiting, &b.unsent, b.link
	if l != nil {
		calls, out = &l.calls, &l.conn.Out
		l.conn.Flush()
	}
	switch {
	case calls.tail != nil && !calls.tail.marked:
		calls.tail.marked = true
		b.appendMark(calls, out)
	case l != nil && l.idle():
		l.batch.markDue = true
		b.appendMark(calls, out)
	}
}

// BeforeWrite implements netloop.Finisher.
func (l *link) BeforeWrite() { l.backend.mark(&l.calls, &l.conn.Out) }

// hold makes the reply that ends with last wait for its mark.
func (l *link) hold(call *Call, last []byte) {
	t := &l.batch
	if call.To != nil {
		t.answers = append(t.answers, answer{call, last})
		if l.partial.Len() > 0 || l.tooLarge {
			call.spilled, call.spill = true, l.unfinished
			l.unfinished = unfinished{partial: l.backend.loop.Arena.NewQueue()}
		}
	}
	if !call.marked {
		return
	}
	t.markDue = true
	// After a silence this was the mark's answer. Calls need not time out to learn that.
	if call.Exchange.Shape != protocol.Pong {
		if _, found := l.backend.codec.ScanMark(t.number, last); found == protocol.MarkEchoed {
			l.broke(errMiscounted)
		}
	}
}

// readMark hands over the batch's replies if in starts with its mark's answer.
func (l *link) readMark(in []byte) (consumed int) {
	t := &l.batch
	consumed, found := l.backend.codec.ScanMark(t.number, in)
	switch {
	case found == protocol.MarkUnfinished:
		return 0
	case found == protocol.MarkMissing, found == protocol.MarkUnnumbered && t.echoes:
		l.broke(errMiscounted)
		return 0
	}
	t.markDue, t.echoes, l.answered = false, t.echoes || found == protocol.MarkEchoed, true
	t.number, t.fetched = t.number+1, 0
	answers, ahead := t.take(), l.calls.head
	for _, a := range answers {
		// Scanning is too quick to hide a cache miss, so the next batch is fetched now.
		if ahead != nil {
			ahead = ahead.next
			prefetch.Around(ahead, senderLead, PlainCallSize)
			t.fetched++
		}
		if a.call.spilled {
			a.call.spilled, l.unfinished, a.call.spill = false, a.call.spill, unfinished{}
		}
		l.complete(a.call, a.last)
	}
	clear(answers)
	if len(answers) == 0 {
		l.dropDeadlineIfIdle()
	}
	return consumed
}

// take empties the batch. What it returns is valid until the next hold.
func (t *batch) take() []answer {
	answers := t.answers
	t.answers, t.kept, t.small = answers[:0], 0, t.small[:0]
	return answers
}

// keepHeld copies the waiting replies out of the input, which is about to be reused.
func (l *link) keepHeld() {
	t := &l.batch
	for ; t.kept < len(t.answers); t.kept++ {
		a := &t.answers[t.kept]
		call := a.call
		if len(a.last) <= smallReply {
			t.small = append(t.small, a.last...)
			a.last = t.small[len(t.small)-len(a.last):]
			continue
		}
		// Chunks pass to the client's output with no second copy.
		if !call.spilled {
			call.spilled, call.spill.partial = true, l.backend.loop.Arena.NewQueue()
		}
		if !call.spill.tooLarge {
			call.spill.partial.Append(a.last)
		}
		a.last = nil
	}
}

// dropHeld forgets the waiting replies, and returns their calls.
func (l *link) dropHeld() (calls callQueue) {
	answers := l.batch.take()
	for _, a := range answers {
		a.call.spill.drop(a.call)
		a.call.spilled = false
		calls.push(a.call)
	}
	clear(answers)
	return calls
}

func (u *unfinished) refund(call *Call) {
	if u.charged > 0 {
		call.Account.Refund(u.charged)
		u.charged = 0
	}
}

func (u *unfinished) drop(call *Call) {
	u.refund(call)
	u.partial.Reset()
	u.tooLarge = false
}

// oldest is the call that has waited longest for its outcome, or nil.
func (l *link) oldest() *Call {
	if len(l.batch.answers) > 0 {
		return l.batch.answers[0].call
	}
	return l.calls.head
}
