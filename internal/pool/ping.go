package pool

import "github.com/cacheproxy/cacheproxy/internal/protocol"

// Ping sends a heartbeat, and then whether any reply came on answered, which
// must have room.
func (b *Backend) Ping(answered chan<- bool) { b.sendHeartbeat(echo(answered)) }

func (b *Backend) sendHeartbeat(to Receiver) {
	heartbeat := &Call{To: to}
	heartbeat.Exchange.Expect(protocol.Single)
	b.send(heartbeat, b.codec.Heartbeat())
}

type echo chan<- bool

func (e echo) Receive(reply Reply) { e <- reply.Err == nil }
