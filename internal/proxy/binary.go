package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
)

// The codec turns the requests of memcached's binary protocol into text, so a reply
// is text until it is queued for the client. That is where these turn it back.

// packetSpace is a worker's room for that. The text may lie in its scratch space.
type packetSpace struct{ head, joined []byte }

// ticket is that of the request being dispatched, or of the slow command: no other
// is parsed until that has been answered.
func (s *session) ticket() memcache.Ticket {
	return memcache.Ticket{Opcode: s.parser.Opcode, Opaque: s.parser.Opaque}
}

func (r *request) keepTicket(req *protocol.Request) {
	echo := append(r.ticket.Echo[:0], req.Echo...)
	r.ticket = r.session.ticket()
	r.ticket.Echo = echo
}

// inBinary returns the response for an answer of the proxy's own, valid until the next.
func (s *session) inBinary(reply []byte) []byte {
	space, ticket := &s.worker.packets, s.ticket()
	head, value := ticket.Respond(space.head[:0], reply)
	space.head = append(head, value...)
	return space.head
}

// respond adds the response for a whole reply to a queue, and returns its size.
func (r *request) respond(to *buffer.Queue, reply []byte) int {
	space := &r.session.worker.packets
	head, value := r.ticket.Respond(space.head[:0], reply)
	space.head = head
	to.Append(head)
	to.Append(value)
	return len(head) + len(value)
}

// receiveInBinary passes on a server's reply. A binary request has one key, and so one part.
func (r *request) receiveInBinary(reply pool.Reply) {
	s := r.session
	space := &s.worker.packets
	if text := reply.Join(&space.joined); r == s.head {
		r.respond(&s.conn.Out, text)
	} else {
		s.flow.buffered += r.respond(&r.reply, text)
	}
	if cap(space.joined) > maxKeptScratch {
		space.joined = nil
	}
}
