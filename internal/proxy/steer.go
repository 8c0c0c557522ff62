package proxy

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// The short cut for a pool whose last stage is a stage.Steerer. A read's keys go
// together to the servers that it names, and only one that finds no answer there
// becomes an op.

// steer reports whether the key can take the short cut, which no other stage may want.
func (at *location) steer(req *protocol.Request, access *stage.Access) bool {
	to := at.server.pool
	if to.steerer == nil || req.Command.Is(protocol.Write) {
		return false
	}
	for _, st := range to.stages[1:] {
		if st.Screen(access) != stage.Pass {
			return false
		}
	}
	server, ok := to.steerer.Steer(req, access)
	at.steered, at.steeredTo = ok, int32(server)
	return ok
}

// asked returns the server that gets the key's part.
func (at location) asked() *serverRoute {
	if at.steered {
		return &at.server.pool.servers[at.steeredTo]
	}
	return at.server
}

// steering is what a steered part has besides.
type steering struct {
	onReply  stage.Done         // receiveSteered, bound once
	found    *protocol.Exchange // the step's, until that has been received
	metaWire []byte             // a meta command, which its key alone does not spell
}

func (p *part) sendSteered(wire []byte) {
	if p.steering == nil {
		p.steering = &steering{onReply: p.receiveSteered}
	}
	asked, server := &p.call.Exchange, p.server
	call := server.newStep(server.pool.routes, stage.Client{Account: p.request.session, Impatient: true}, p.steering.onReply)
	expect(call, p.request.command, nil)
	call.Exchange.Keys, call.Exchange.Names = asked.Keys, append(call.Exchange.Names, asked.Names...)
	if p.steering.found = &call.Exchange; asked.Shape == protocol.Meta {
		p.steering.metaWire = append(p.steering.metaWire[:0], wire...)
	}
	server.backend.Send(call, wire)
}

func (p *part) receiveSteered(result stage.Result) {
	found := p.steering.found
	p.steering.found = nil
	if result.Err == nil && !result.Failed && found.Misses == 0 {
		if final := p.server.pool.steerer.Accept(p.server.index, p.request.command, result.Reply, found.Sizes); final != nil {
			p.receiveResult(stage.Result{Reply: final})
			return
		}
	}
	if found.Shape == protocol.Meta {
		p.resume(p.steering.metaWire, result, p.receiveResult)
	} else {
		p.resumeItems(result, found.Sizes)
	}
}

// resume makes an op of a read of one key, for which the part's server gave first.
func (p *part) resume(wire []byte, first stage.Result, done stage.Done) {
	s, to := p.request.session, p.server.pool
	op := s.worker.newOp(s.routeTo(p.server), s.Client(), wire)
	op.Owner = to.table.Place(op.Keys[0])
	to.steerer.Resume(op, p.server.index, first, done)
}

// A gathering has the items of a part's keys, while some are sought elsewhere.
type gathering struct {
	part    *part
	items   [][]byte
	pending int
	charged int
	failure *stage.Result // the first
}

// resumeItems keeps the items that will do, and resumes the other keys.
func (p *part) resumeItems(result stage.Result, sizes []int) {
	cmd, names, rest := p.request.command, p.call.Exchange.Names, result.Reply
	g := &gathering{part: p, items: make([][]byte, p.values()), pending: p.values() + 1}
	for i := range g.items {
		var key []byte
		key, names, _ = bytes.Cut(names, []byte(" "))
		first := result
		if result.Err == nil && !result.Failed {
			item := rest[:sizes[i]]
			if rest = rest[len(item):]; len(item) > 0 {
				if final := p.server.pool.steerer.Accept(p.server.index, cmd, item, sizes[i:i+1]); final != nil {
					g.add(i, stage.Result{Reply: final})
					continue
				}
			}
			first.Reply = p.request.session.codec.AppendItemsTail(slices.Clip(item))
		}
		p.resume(memcache.Retrieval(cmd, key), first, func(result stage.Result) {
			if !result.Failed {
				result.Reply = memcache.TrimEnd(result.Reply)
			}
			g.add(i, result)
		})
	}
	g.step()
}

// add takes one key's item, which is empty for a miss, or its failure.
func (g *gathering) add(i int, result stage.Result) {
	switch item := result.Reply; {
	case g.failure != nil:
	case result.Err != nil || result.Failed:
		g.failure = &stage.Result{Reply: bytes.Clone(result.Reply), Failed: result.Failed, Err: result.Err}
	case !g.part.request.session.Charge(len(item)):
		g.failure = &stage.Result{Err: errReplyTooLarge}
	default:
		g.items[i], g.charged = bytes.Clone(item), g.charged+len(item)
	}
	g.step()
}

func (g *gathering) step() {
	if g.pending--; g.pending > 0 {
		return
	}
	s := g.part.request.session
	if s.Refund(g.charged); g.failure != nil {
		g.part.receiveResult(*g.failure)
	} else {
		g.part.receiveResult(stage.Result{Reply: slices.Concat(append(g.items, s.codec.AppendItemsTail(nil))...)})
	}
}
