package pool

import (
	"errors"
	"io"
	"net/netip"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/platform/prefetch"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

var errSurplusReply = errors.New("it sent a reply that nothing asked for")

// link is one connection to a backend, and the calls sent on it. Replies come
// in the order of the calls, so the oldest call owns the next byte; batch.go
// checks that they did.
type link struct {
	backend  *Backend
	conn     *netloop.Conn
	peer     netip.Addr // what a host name resolved to
	openedAt time.Duration
	activeAt time.Duration

	calls     callQueue
	abandoned callQueue // stand-ins for timed-out calls, all older than calls
	pushes    callQueue // holds push while one is being read
	push      Call
	prelude   protocol.Exchange // for the replies that a call has dropped
	dropped   []byte            // the start of one of those
	unfinished
	batch batch

	moved        int // bytes read and written since the last deadline check
	graceUntil   time.Duration
	answered     bool // the server has replied, so it did not just accept and close
	retiring     bool // takes no new calls, and ends with its last reply
	disconnected bool
}

// Receive matches input to calls.
func (l *link) Receive(in []byte) (consumed int) {
	l.activeAt = l.backend.loop.Now()
	l.moved += len(in)
	if !l.answered && len(in) > len(fullReply) && in[0] == '-' {
		l.backend.noteFull(string(in[1:][:len(fullReply)]))
	}
	for consumed < len(in) && !l.disconnected {
		if l.batch.markDue {
			n := l.readMark(in[consumed:])
			if consumed += n; n == 0 {
				break
			}
			continue
		}
		queue := l.nextInLine(in[consumed])
		call := queue.head
		if queue.length == queue.unmarked { // no call, or none that has been written
			l.broke(errSurplusReply)
			break
		}
		if l.batch.fetched--; l.batch.fetched < 0 {
			prefetch.Around(call.next, senderLead, PlainCallSize)
		}
		exchange := &call.Exchange
		if call.Prelude > 0 {
			exchange = &l.prelude
		}
		n, done, err := l.backend.codec.Scan(exchange, in[consumed:])
		if err != nil {
			l.broke(err)
			break
		}
		piece := in[consumed : consumed+n]
		consumed += n
		switch {
		case call.Prelude > 0:
			l.noteDropped(call, piece, done)
			if done {
				call.Prelude--
				l.prelude.Expect(protocol.Single)
			}
		case done && (!l.backend.isPrivate() || call.marked):
			l.hold(queue.pop(), piece)
		case done:
			l.complete(queue.pop(), piece)
		default:
			l.keepPiece(call, piece)
		}
		if !done {
			break
		}
	}
	l.keepHeld()
	if l.retiring {
		l.retire()
	}
	return consumed
}

// nextInLine returns the queue whose head owns the next byte of input.
func (l *link) nextInLine(next byte) *callQueue {
	queue := &l.calls
	if l.abandoned.head != nil {
		queue = &l.abandoned
	}
	if l.backend.listener != nil && l.pushes.head == nil {
		l.expectPush(next, queue.head)
	}
	if l.pushes.head != nil {
		return &l.pushes
	}
	return queue
}

// keepPiece holds a piece of an unfinished reply, if its caller can afford it.
func (l *link) keepPiece(call *Call, piece []byte) {
	if call.To == nil || l.tooLarge {
		return
	}
	if call.Account != nil {
		l.tooLarge = !call.Account.Charge(len(piece))
	} else {
		l.tooLarge = l.partial.Len()+len(piece) > l.backend.options.MaxReplySize
	}
	if l.tooLarge {
		l.refund(call)
		l.partial.Reset()
		return
	}
	if call.Account != nil {
		l.charged += len(piece)
	}
	l.partial.Append(piece)
}

// dropPartial forgets the unfinished reply to the oldest call.
func (l *link) dropPartial() {
	if l.pushes.head == nil {
		l.drop(l.calls.head)
	}
}

func (l *link) complete(call *Call, last []byte) {
	b := l.backend
	l.answered = true
	if call.To == nil {
		l.dropDeadlineIfIdle()
		return
	}
	if l.tooLarge {
		l.tooLarge = false
		b.fail(call, b.failure(TooLarge, "sent a reply too large for this client's buffer (limits.client_buffer)"))
		return
	}
	if call.Exchange.Failed && l.redirected(call, last) {
		return
	}
	call.forget()
	if call != &l.push {
		b.stats.countReply(call, b.loop.Now()-max(call.queuedAt, l.openedAt))
	}
	b.load.amount += uint64(l.partial.Len()+len(last)) / bytesPerLoad
	if l.partial.Len() == 0 {
		call.To.Receive(Reply{last: last})
		return
	}
	l.refund(call)
	earlier := &l.backend.lent
	*earlier, l.partial = l.partial, b.loop.Arena.NewQueue()
	call.To.Receive(Reply{earlier: earlier, last: last})
	earlier.Reset()
}

// Sent notes progress on a large request.
func (l *link) Sent(bytes int) {
	if bytes >= largeWrite {
		l.moved += bytes
		l.activeAt = l.backend.loop.Now()
	}
}

// InputEnded means the server closed the connection.
func (l *link) InputEnded() { l.broke(io.EOF) }

// Closed means the socket is gone.
func (l *link) Closed(err error) { l.broke(err) }

func (l *link) idle() bool { return l.calls.head == nil && l.abandoned.head == nil && !l.batch.markDue }

// retire ends the link as soon as its calls are answered.
func (l *link) retire() {
	l.retiring = true
	if l.idle() && !l.disconnected {
		l.end(nil)
		l.backend.afterLink()
	}
}

// broke handles a connection that the server closed or put out of step.
func (l *link) broke(cause error) {
	if l.disconnected {
		return
	}
	b := l.backend
	b.linkLost(l, cause)
	l.end(b.failure(Disconnected, "dropped the connection; the request may have taken effect"))
}

// end resets the connection, so that fewer of its writes land late.
func (l *link) end(err *Error) {
	l.disconnected = true
	l.backend.linksEnded++
	l.backend.link = nil
	l.conn.Reset()
	l.dropPartial()
	l.partial.Reset()
	held := l.dropHeld()
	l.backend.failAll(&held, err)
	l.backend.failAll(&l.calls, err)
}
