package pool

import (
	"context"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A Pinger reports whether a server replies, before ctx ends, on a connection
// that an event loop already has. That tells a full server from a dead one: over
// TLS, a Redis at maxclients hangs up on newcomers just as a relay to nothing does.
type Pinger func(ctx context.Context, target Target) bool

// Ping sends a heartbeat, and then whether any reply came on answered, which
// must have room.
func (b *Backend) Ping(answered chan<- bool) { b.sendHeartbeat(pingReceiver(answered)) }

func (b *Backend) sendHeartbeat(to Receiver) {
	heartbeat := &Call{To: to}
	heartbeat.Exchange.Expect(protocol.Pong)
	b.send(heartbeat, b.codec.Heartbeat())
}

type pingReceiver chan<- bool

func (e pingReceiver) Receive(reply Reply) { e <- reply.Err == nil }
