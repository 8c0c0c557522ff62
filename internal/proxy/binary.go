package proxy

import (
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
func (s *session) inBinary(ticket memcache.Ticket, reply []byte) []byte {
	space := &s.worker.packets
	head, value := ticket.Respond(space.head[:0], reply)
	space.head = append(head, value...)
	return space.head
}

// respond queues the response for a whole reply, or for one key's item.
func (r *request) respond(ticket *memcache.Ticket, reply []byte) {
	s := r.session
	space, to := &s.worker.packets, &s.conn.Out
	head, value := ticket.Respond(space.head[:0], reply)
	if space.head = head; r != s.head {
		to = &r.reply
		s.flow.buffered += len(head) + len(value)
	}
	to.Append(head)
	to.Append(value)
	if cap(space.joined) > maxKeptScratch {
		space.joined = nil
	}
}

// respondToBurst answers quiet gets that were asked as one. They are separate requests
// to the client, so a server's failure is that of its own keys alone.
func (r *request) respondToBurst() {
	s := r.session
	joined := &s.worker.packets.joined
	for i, ticket := range memcache.Tickets(r.ticket.Echo) {
		switch p := r.parts[r.order[i]]; {
		case p.failure != nil:
			r.respond(&ticket, s.errorReply(protocol.ServerError, p.failure.Message))
		case p.call.Exchange.Failed:
			r.respond(&ticket, p.reply.Front(p.reply.Len(), joined))
		default:
			if size := p.call.Exchange.Sizes[p.merged]; size > 0 {
				r.respond(&ticket, p.reply.Front(size, joined))
				p.reply.Discard(size)
				s.flow.buffered -= size
			}
			p.merged++
		}
	}
	if cap(r.ticket.Echo) > maxKeptKeyBytes {
		r.ticket.Echo = nil
	}
}
