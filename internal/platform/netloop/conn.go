package netloop

import (
	"errors"
	"io"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
)

// lingerTime is how long a finished connection waits for its peer to close.
// Closing over unread input sends a reset, which can destroy our last replies.
const lingerTime = 500 * time.Millisecond

// Handler hears what happens on a connection. The loop calls it, never a
// method of Conn, so a handler is not re-entered.
type Handler interface {
	// Receive is offered all unconsumed input, and returns how much it used.
	// It may not keep in.
	Receive(in []byte) (consumed int)
	// Sent follows a write that made room in Out.
	Sent(bytes int)
	// InputEnded means the peer will send no more. Output may still flow.
	InputEnded()
	// Closed is the last call. err is nil if this side asked for the close.
	Closed(err error)
}

// A Finisher is a Handler that adds to Out just before it is written, when all
// that the iteration has for the peer is known.
type Finisher interface {
	BeforeWrite()
}

// transport is a non-blocking byte stream with edge-triggered readiness.
type transport interface {
	// read reports more when another read might find input without a new event.
	read(p []byte) (n int, more bool, err error)
	// write reports blocked when it must wait for an event to write the rest.
	write(pieces [][]byte) (n int, blocked bool, err error)
	closeWrite()
	close(reset bool)
}

type connState uint8

const (
	open      connState = iota
	finishing           // writing the last output
	lingering           // waiting for the peer to close
	closing             // to be torn down when the iteration ends
	closed
)

// Conn is a connection that a loop owns.
type Conn struct {
	// Out is what is yet to be written. Call Flush after adding to it.
	Out buffer.Queue

	loop      *Loop
	transport transport
	handler   Handler
	finisher  Finisher // the handler, if it is one
	in        buffer.Span
	linger    *Timer
	err       error
	state     connState

	inReady, inDirty bool // already on the loop's lists
	readable         bool // the socket may have input
	blocked          bool // the socket cannot take more output
	paused           bool
	redeliver        bool // held input has not been offered since Resume
	inputEnded       bool
	reset            bool
}

// A Stream is a *Socket or a *Pipe.
type Stream interface {
	attach(c *Conn) error
}

// Attach puts a stream under the loop. On failure the stream is closed.
func (l *Loop) Attach(stream Stream, handler Handler) (*Conn, error) {
	c := &Conn{Out: l.Arena.NewSendQueue(), in: l.Arena.NewSpan(), loop: l, handler: handler}
	c.finisher, _ = handler.(Finisher)
	if err := stream.attach(c); err != nil {
		return nil, err
	}
	return c, nil
}

func (s *Socket) attach(c *Conn) error {
	c.transport = s
	if err := c.loop.poller.watch(s, c); err != nil {
		s.Close()
		return err
	}
	if s.secure != nil {
		s.secure.attach(c.loop, s)
		c.transport = s.secure
		c.notify(true, false) // the handshake may have read past its end
	}
	return nil
}

// Unread is the number of bytes received that the handler has not consumed.
func (c *Conn) Unread() int { return c.in.Len() }

// Flush has Out written when this iteration ends.
func (c *Conn) Flush() {
	if !c.inDirty {
		c.inDirty = true
		c.loop.dirty = append(c.loop.dirty, c)
	}
}

// Pause, called from Receive, stops input, which in time pushes back on the peer.
func (c *Conn) Pause() { c.paused = true }

// Resume offers the handler its unconsumed input again, and then reads on.
func (c *Conn) Resume() {
	c.paused, c.redeliver = false, true
	c.markReady()
}

// Finish writes what is in Out, ignoring further input, and then closes.
func (c *Conn) Finish() {
	if c.state == open {
		c.state = finishing
		c.Resume()
		c.Flush()
	}
}

// Close drops the connection and whatever is unwritten.
func (c *Conn) Close() { c.fail(nil) }

// Reset is Close with a TCP reset, which also drops what the kernel has not sent.
func (c *Conn) Reset() {
	c.reset = true
	c.Close()
}

func (c *Conn) fail(err error) {
	if c.state < closing {
		c.state, c.err = closing, err
		c.Flush()
	}
}

func (c *Conn) markReady() {
	if !c.inReady {
		c.inReady = true
		c.loop.ready = append(c.loop.ready, c)
	}
}

// notify records a readiness event from the poller.
func (c *Conn) notify(readable, writable bool) {
	if readable {
		c.readable = true
		c.markReady()
	}
	if writable && c.blocked {
		c.blocked = false
		c.Flush()
	}
}

func (c *Conn) serveInput() {
	c.inReady = false
	if c.redeliver && !c.paused {
		c.redeliver = false
		c.deliver(nil)
	}
	if c.paused || !c.readable || c.inputEnded || c.state >= closing {
		return
	}
	if !c.loop.batch.read(c) {
		c.read()
	}
}

func (c *Conn) read() {
	n, more, err := c.transport.read(c.loop.scratch)
	c.received(c.loop.scratch[:n], more, err)
}

func (c *Conn) received(fresh []byte, more bool, err error) {
	c.readable = more
	switch {
	case len(fresh) > 0:
		c.deliver(fresh)
	case errors.Is(err, io.EOF) && c.redeliver:
		c.readable = true // resumed while its read waited in a batch: the held input goes first
	case errors.Is(err, io.EOF):
		c.endInput()
	case err != nil:
		c.fail(err)
	}
	if more {
		c.markReady()
	}
}

// deliver offers fresh input in place when it can, and keeps only what is left.
func (c *Conn) deliver(fresh []byte) {
	switch {
	case c.state != open:
		c.in.Reset()
	case c.in.Len() > 0:
		c.in.Append(fresh)
		c.in.Discard(c.handler.Receive(c.in.Bytes()))
	case len(fresh) > 0:
		c.in.Append(fresh[c.handler.Receive(fresh):])
	}
}

func (c *Conn) endInput() {
	c.inputEnded = true
	switch c.state {
	case open:
		c.handler.InputEnded()
	case lingering:
		c.Close()
	}
}

func (c *Conn) serveOutput() {
	c.inDirty = false
	if c.finisher != nil && c.state == open {
		c.finisher.BeforeWrite()
	}
	if c.state != open || c.blocked || !c.loop.batch.write(c) {
		c.loop.batch.run() // so that peers are served in the order of the list
		c.wrote(0, nil)
	}
}

// wrote goes on from a write of the first sent bytes: it writes the rest, and
// closes the connection if that is due.
func (c *Conn) wrote(sent int, err error) {
	c.Out.Discard(sent)
	if err != nil {
		c.fail(err)
	}
	if c.state <= finishing {
		c.write(sent)
	}
	if c.state == finishing && c.Out.Len() == 0 && !c.blocked {
		c.startLinger()
	}
	if c.state == closing {
		c.tearDown()
	}
}

func (c *Conn) write(sent int) {
	for c.Out.Len() > 0 && !c.blocked {
		n, blocked, err := c.transport.write(c.Out.Peek(c.loop.pieces[:]))
		if err != nil {
			c.fail(err)
			return
		}
		c.Out.Discard(n)
		c.blocked = blocked
		sent += n
	}
	if sent > 0 {
		c.handler.Sent(sent)
	}
}

func (c *Conn) startLinger() {
	if c.inputEnded {
		c.Close()
		return
	}
	c.state = lingering
	c.transport.closeWrite()
	c.linger = &Timer{Fire: c.Close}
	c.loop.Schedule(c.linger, c.loop.now+lingerTime)
}

func (c *Conn) tearDown() {
	c.state = closed
	if c.linger != nil {
		c.loop.Cancel(c.linger)
	}
	c.transport.close(c.reset)
	c.in.Reset()
	c.Out.Reset()
	c.handler.Closed(c.err)
}
