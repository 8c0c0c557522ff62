package pool

import "github.com/cacheproxy/cacheproxy/internal/protocol"

// Private returns a backend with a connection of its own to the same server,
// for commands that block or leave state behind. That state dies with the
// connection, so it never reconnects: it closes, and its calls fail from then on.
// onClose runs once, however it comes to close.
func (b *Backend) Private(resp3 bool, onClose func()) *Backend {
	target := b.target
	target.RESP3 = resp3
	private := newBackend(b.options, target, b.codec, b.Timeout)
	private.stats, private.release = b.stats, onClose
	private.dial()
	return private
}

// A Listener hears what a private backend says unasked.
type Listener struct {
	// Pushed gets each RESP3 push, and any other reply that no call waits for.
	// message is valid only until it returns.
	Pushed func(message []byte)
	// Lost means that the connection failed, and the backend has closed.
	Lost func()
}

// Listen sets or, with nil, removes a private backend's listener.
func (b *Backend) Listen(listener *Listener) { b.listener = listener }

// Write sends a request that draws no reply, only pushes, such as SUBSCRIBE.
func (b *Backend) Write(wire []byte) {
	switch {
	case b.closed:
	case b.link != nil:
		b.link.conn.Out.Append(wire)
		b.link.conn.Flush()
	default:
		b.unsent.Append(wire)
	}
}

// pushReceiver passes a push, read as if it were a reply, to the listener.
type pushReceiver struct{ backend *Backend }

func (p pushReceiver) Receive(reply Reply) {
	if reply.Err != nil {
		p.backend.afterLink() // a listener must never miss a message unawares
	} else if p.backend.listener != nil {
		p.backend.listener.Pushed(reply.Bytes())
	}
}

// expectPush starts on a push if the next value, which begins with first, is one.
func (l *link) expectPush(first byte, next *Call) {
	const pushType = '>'
	if next == nil || first == pushType && !next.Exchange.Progress.Started && !l.prelude.Progress.Started {
		l.push.To = pushReceiver{l.backend}
		l.push.Exchange.Expect(protocol.Unasked)
		l.pushes.push(&l.push)
	}
}
