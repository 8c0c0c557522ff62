package replica

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// Most reads end at the first server that they ask, so the proxy takes that step by
// itself. A read, in read.go, takes over if it finds nothing plain there.

var _ stage.Steerer = (*group)(nil)

// Steer implements stage.Steerer. It names the server that a read would ask first.
func (g *group) Steer(req *protocol.Request, access *stage.Access) (index int, ok bool) {
	if !memcache.FetchesValues(req) || memcache.EchoesEncodedKey(req) {
		return 0, false
	}
	if s := g.servers[access.Owner]; s.local && s.state == plan.InService && s.readable() {
		return access.Owner, true // as the primary, it needs no list
	}
	holders := g.holders(access.Owner, access.Key)
	for _, i := range holders {
		if s := g.servers[i]; s.local && g.synced && s.state == plan.InService {
			return i, s.readable()
		}
	}
	primary := g.Primary(holders)
	return primary, primary >= 0 && g.servers[primary].readable()
}

// readable reports whether the server may be asked with no check first.
func (s *server) readable() bool { return !s.suspected && s.Available() && s.trusted() }

// Accept implements stage.Steerer.
func (g *group) Accept(index int, command *protocol.Command, reply []byte, sizes []int) []byte {
	s := g.servers[index]
	if !s.trusted() || mayShowPlaceholder(command, reply, sizes) {
		return nil
	}
	s.traffic.reads += uint64(max(len(sizes), 1))
	s.traffic.readBytes += uint64(len(reply))
	if !command.Is(protocol.ShowsTokens) {
		return reply
	}
	if reply = memcache.AppendMappedTokens(g.mapped[:0], reply, s.clientToken); cap(reply) <= maxMappedBuffer {
		g.mapped = reply
	}
	return reply
}

// maxMappedBuffer is the largest that a pool keeps for the next reply.
const maxMappedBuffer = 256 << 10

// mayShowPlaceholder looks closely only at empty items.
func mayShowPlaceholder(command *protocol.Command, reply []byte, sizes []int) bool {
	if command.Shape == protocol.Meta {
		return memcache.MayBeEmpty(reply) && !memcache.IsLeased(reply) // a lease is given only once
	}
	for _, size := range sizes {
		if memcache.MayBeEmpty(reply[:size]) {
			if flags, _ := memcache.ReplyFlags(reply); flags == store.PlaceholderFlags {
				return true
			}
		}
		reply = reply[size:]
	}
	return false
}

// Resume implements stage.Steerer.
func (g *group) Resume(op *stage.Op, index int, first stage.Result, done stage.Done) {
	if op.Command.Shape == protocol.Meta && memcache.MayBeEmpty(first.Reply) {
		g.Handle(op, done) // which asks for the item's flags
		return
	}
	holders, asked := g.holders(op.Owner, op.Keys[0]), g.servers[index]
	r := g.newRead(op, holders, g.servers[g.Primary(holders)], done)
	isAsked := func(s *server) bool { return s == asked }
	r.quick, r.slow = slices.Insert(slices.DeleteFunc(r.quick, isAsked), 0, asked), slices.DeleteFunc(r.slow, isAsked)
	r.asked, r.server, r.sent.Client.Impatient = 1, asked, true
	r.heard(first)
}
