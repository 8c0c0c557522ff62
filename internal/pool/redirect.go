package pool

import (
	"bytes"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A Follower keeps up with servers whose roles Redis decides.
type Follower interface {
	// Suspect hears that a pool's table may be out of date.
	Suspect(pool string)
	// Redirect is offered each error reply of a Cluster server. If it takes the
	// call, it must Resend or Abort it.
	Redirect(from *Backend, call *Call, reply []byte) (taken bool)
}

// Detour is what a call to a Cluster server keeps so that it can be sent on. A
// redirected request has not run, so this is no retry.
type Detour struct {
	Since  time.Duration // when it was first redirected
	Hops   int
	Asking bool // it was last sent behind ASKING

	request    buffer.Queue
	prelude    int
	firstError []byte // of the prelude, where a transaction is redirected
}

var asking = []byte("*1\r\n$6\r\nASKING\r\n")

func (b *Backend) keepForRedirect(call *Call, wire []byte) {
	call.kept = true
	call.Detour = Detour{request: b.loop.Arena.NewQueue(), prelude: call.Prelude}
	call.Detour.request.Append(wire)
}

func (c *Call) forget() {
	if c.kept {
		c.kept = false
		c.Detour.request.Reset()
	}
}

// Resend sends a redirected call to this backend.
func (b *Backend) Resend(call *Call, ask bool) {
	d := &call.Detour
	d.Hops++
	d.Asking, d.firstError, call.Prelude = ask, nil, d.prelude
	var wire []byte
	if ask {
		wire = append(wire, asking...)
		call.Prelude++
	}
	call.Exchange.Restart()
	b.stats.requests++
	b.send(call, d.request.AppendTo(wire))
}

// Abort fails a redirected call.
func (c *Call) Abort(err *Error) {
	c.forget()
	c.To.Receive(Reply{Err: err})
}

// redirected deals with an error reply that may be about the server's role.
func (l *link) redirected(call *Call, last []byte) bool {
	b := l.backend
	reply := last
	if l.partial.Len() > 0 {
		reply = append(l.partial.AppendTo(nil), last...)
	}
	if !call.isInternal() {
		b.role.noteError(reply)
	}
	if b.options.Follower == nil {
		return false
	}
	if protocol.HasAnyPrefix(reply, "-READONLY ", "-LOADING ") {
		b.options.Follower.Suspect(b.target.Pool)
	}
	if !call.kept {
		return false
	}
	if call.Detour.firstError != nil {
		reply = call.Detour.firstError
	}
	if call.Detour.Hops == 0 {
		call.Detour.Since = b.loop.Now()
	}
	if !b.options.Follower.Redirect(b, call, reply) {
		return false
	}
	l.refund(call)
	l.partial.Reset()
	return true
}

// noteDropped keeps the first error among the replies that a call drops.
func (l *link) noteDropped(call *Call, piece []byte, done bool) {
	const longestRedirect = 512
	if len(l.dropped) < longestRedirect {
		l.dropped = append(l.dropped, piece[:min(len(piece), longestRedirect)]...)
	}
	if !done {
		return
	}
	if l.prelude.Failed && call.kept && call.Detour.firstError == nil {
		call.Detour.firstError = bytes.Clone(l.dropped)
	}
	l.dropped = l.dropped[:0]
}
