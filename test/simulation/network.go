package simulation

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/failover"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

var networkMoves = []move{
	{weight: 100, play: deliverRequest},
	{weight: 100, play: deliverReply},
	{weight: 4, play: stallLink},
}

// A link is one proxy's connection to one server: a queue in each direction.
type link struct {
	name     string
	proxy    *proxy
	server   *server
	requests []*call
	replies  []*call
	stalled  bool // nothing moves
	down     bool // calls fail unsent
	breaks   uint64
}

type call struct {
	link     *link
	env      *env
	cause    *request
	wire     []byte
	exchange protocol.Exchange
	result   stage.Result
	done     stage.Done
	ran      bool // the server has run it
	// impatient is set while it may time out alone, with its link unbroken.
	impatient bool
}

// An endpoint is a link as the stages of one plan see it.
type endpoint struct {
	env  *env
	link *link
}

// Load is random, so that every choice that load could lead to is made. Owners of
// keys mostly look busy, as a hot key's does.
func (e endpoint) Load() uint64 {
	w := e.env.world
	if e.link.server == w.owner(e.env.view, keys[w.keyHabit%len(keys)]) {
		return w.random.Uint64N(3000)
	}
	return w.random.Uint64N(1000)
}

func (e endpoint) Available() bool { return !e.link.refuses() }

func (l *link) refuses() bool { return l.down || l.proxy.verdicts[l.server] == failover.Down }

func (e endpoint) Connection() uint64 { return e.link.breaks }

func (e endpoint) Forward(op *stage.Op, done stage.Done) {
	if op.Prelude > 0 {
		e.forwardTransaction(op, done)
		return
	}
	c := &call{wire: op.Wire, exchange: protocol.Exchange{Shape: op.Command.Shape}, done: done, impatient: op.Client.Impatient}
	if op.Command.Shape != protocol.Single {
		for _, key := range op.Keys {
			c.exchange.AddKey(key)
		}
	}
	e.send(c)
}

func (e endpoint) Send(_ stage.Client, wire []byte, shape protocol.Shape, done stage.Done) {
	e.send(&call{wire: bytes.Clone(wire), exchange: protocol.Exchange{Shape: shape}, done: done})
}

func (e endpoint) send(c *call) {
	w, l := e.env.world, e.link
	c.link, c.env, c.cause = l, e.env, w.cause
	e.env.inFlight++
	for _, edit := range w.onSend {
		edit(w, c)
	}
	c.wire = w.datePlaceholders(c.wire)
	if l.refuses() {
		c.result.Err = &pool.Error{Failure: pool.Unavailable, Message: "unavailable"}
		l.replies = append(l.replies, c)
	} else {
		l.requests = append(l.requests, c)
	}
}

func (w *world) links() (all []*link) {
	for _, p := range w.proxies {
		all = append(all, p.links...)
	}
	return all
}

func deliverRequest(w *world) bool {
	l, ok := pick(w, w.links(), func(l *link) bool { return !l.stalled && !l.server.hung && len(l.requests) > 0 })
	if ok {
		l.proxy.iteration++
		l.deliver(w)
	}
	return ok
}

// deliver runs the next request. It runs a transaction whole, which nobody can
// tell from its parts arriving one by one, since links share a real connection.
func (l *link) deliver(w *world) {
	for open := false; len(l.requests) > 0; {
		c := l.requests[0]
		l.requests, l.replies = l.requests[1:], append(l.replies, c)
		if wire := w.arrive(l.server, c.wire); w.serve != nil {
			c.result.Reply = w.serve(w, l.server, c, wire)
		} else {
			c.result.Reply = l.server.exchange(wire, &c.exchange)
		}
		c.result.Failed, c.ran = c.exchange.Failed, true
		w.logf("%s runs %s: %s", l.name, brief(c.wire), brief(c.result.Reply))
		if open = (open || c.is("MULTI")) && !c.is("EXEC"); !open {
			return
		}
	}
}

// is reports whether the call is a Redis command with no arguments.
func (c *call) is(command string) bool {
	return bytes.EqualFold(c.wire, []byte(testbed.Command(command)))
}

func deliverReply(w *world) bool {
	l, ok := pick(w, w.links(), func(l *link) bool { return !l.stalled && len(l.replies) > 0 })
	if ok {
		c := l.replies[0]
		l.replies = l.replies[1:]
		if c.result.Err != nil {
			w.logf("%s fails %s", l.name, brief(c.wire))
		} else {
			w.logf("%s hears %s", l.name, brief(c.result.Reply))
		}
		w.cause = c.cause
		c.done(c.result)
		clear(c.result.Reply) // a stage may not keep it
		c.env.inFlight--
	}
	return ok
}

// stallLink holds one link back while much else happens, which choosing evenly
// among the links would almost never do.
func stallLink(w *world) bool {
	l, ok := pick(w, w.links(), func(l *link) bool { return l.stalled })
	if ok {
		l.stalled = false
		w.logf("%s flows", l.name)
	} else if l, ok = pick(w, w.links(), func(l *link) bool { return !l.stalled && len(l.requests) > 0 }); ok {
		l.stalled = true
		w.logf("%s stalls", l.name)
	}
	return ok
}
