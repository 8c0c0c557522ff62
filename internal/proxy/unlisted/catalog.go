// Package unlisted asks a pool's servers about the commands that the table lacks,
// and remembers what they say. Each event loop has its own Catalogs, so it takes no lock.
//
// Only a name that some server knows is kept as a command, and none is ever evicted.
// So made-up names cost other clients nothing, and cost the servers one request in
// each askInterval at most.
package unlisted

import (
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// maxNames bounds the commands of one catalog, and as many absent names.
	maxNames = 1024
	// A server is asked about namesPerAsk at a time, and askInterval after its last answer.
	namesPerAsk = 256
	askInterval = 50 * time.Millisecond
	// patience is how long a slow server is waited for, once another has answered.
	patience = 200 * time.Millisecond

	// Modules come and go. A command is asked about again in the background after
	// refreshAfter, and is not believed after commandLife.
	refreshAfter = 10 * time.Second
	commandLife  = time.Minute
	absenceLife  = time.Second
)

// An Answer is what the servers said of a name.
type Answer struct {
	Command *resp.Description // nil if no server has it, or none would say
	Problem string            // why none would say
}

type entry struct {
	Answer
	heard    time.Duration
	revision int64 // of the routing document, which may bring other servers
}

// Catalogs has one for each pool that a listener leads to. The zero value is ready.
type Catalogs struct{ byPool map[string]*Catalog }

// Of returns a pool's catalog, which its databases share.
func (all *Catalogs) Of(home *routing.Pool) *Catalog {
	c := all.byPool[home.Declared()]
	if c == nil {
		if all.byPool == nil {
			all.byPool = map[string]*Catalog{}
		}
		c = &Catalog{commands: map[string]entry{}, absent: map[string]entry{}, waiting: map[string][]func(Answer){}}
		all.byPool[home.Declared()] = c
	}
	return c
}

// A Catalog holds the answers of the servers that one pool leads to.
type Catalog struct {
	commands, absent map[string]entry

	// A connection waits for one name at a time, so these are bounded by the
	// connections and by the commands that are being refreshed.
	waiting map[string][]func(Answer)
	queue   []string // those of waiting that have yet to be sent
	busy    bool     // asking, or pausing afterwards
}

// Recall returns what is known of a name, or false if the servers must be asked.
func (c *Catalog) Recall(s command.Session, name []byte) (_ Answer, known bool) {
	routes := s.Routes()
	e, found := c.commands[string(name)]
	life := commandLife
	if !found {
		e, found = c.absent[string(name)]
		life = absenceLife
	}
	age := routes.Env.Now() - e.heard
	if !found || age > life || e.revision != routes.Plan.Routing.Revision {
		return Answer{}, false
	}
	if age > refreshAfter && c.waiting[string(name)] == nil {
		c.Ask(s, string(name), func(Answer) {})
	}
	return e.Answer, true
}

// Ask calls done later, with the servers' answer.
func (c *Catalog) Ask(s command.Session, name string, done func(Answer)) {
	if c.waiting[name] == nil {
		c.queue = append(c.queue, name)
	}
	if c.waiting[name] = append(c.waiting[name], done); !c.busy {
		c.busy = true
		s.Later(0, func() { c.askNext(s) })
	}
}

// askNext needs s only for its pool and its loop, so the client may have left.
func (c *Catalog) askNext(s command.Session) {
	if c.busy = len(c.queue) > 0; !c.busy {
		c.queue = nil
		return
	}
	names := slices.Clone(c.queue[:min(len(c.queue), namesPerAsk)])
	c.queue = c.queue[len(names):]
	revision := s.Routes().Plan.Routing.Revision
	askServers(s, names, func(answers []Answer) {
		now := s.Routes().Env.Now()
		for i, name := range names {
			c.keep(name, entry{answers[i], now, revision})
			waiting := c.waiting[name]
			delete(c.waiting, name)
			for _, done := range waiting {
				done(answers[i])
			}
		}
		s.Later(askInterval, func() { c.askNext(s) })
	})
}

func (c *Catalog) keep(name string, e entry) {
	_, had := c.commands[name]
	switch {
	case e.Command == nil && e.Problem != "" && had: // it stands for the rest of its life
	case e.Command == nil:
		if delete(c.commands, name); len(c.absent) >= maxNames {
			clear(c.absent)
		}
		c.absent[name] = e
	default:
		if !had && len(c.commands) >= maxNames {
			maps.DeleteFunc(c.commands, func(_ string, old entry) bool { return e.heard-old.heard > commandLife })
		}
		if delete(c.absent, name); had || len(c.commands) < maxNames {
			c.commands[name] = e
		}
	}
}

// askServers asks them all, since a module may be on only some, or in several versions.
func askServers(s command.Session, names []string, done func([]Answer)) {
	routes, wire := s.Routes().First(), resp.AppendDescribe(nil, names)
	servers := command.Distinct(routes.InService(), routing.Place.Address)
	answers, pending, heard := make([]Answer, len(names)), len(servers), false
	problem, cancel := "every server is out of service", func() {}
	finish := func() {
		cancel()
		if pending = 0; !heard {
			answers = slices.Repeat([]Answer{{Problem: problem}}, len(names))
		}
		done(answers)
	}
	if pending == 0 {
		finish()
	}
	for _, at := range servers {
		routes.Server(at).Send(stage.Client{}, wire, protocol.Single, func(result stage.Result) {
			if pending == 0 {
				return
			}
			if failure := command.FailureOf(result, "COMMAND INFO"); failure != nil {
				problem = failure.Message
			} else if items := resp.Value(result.Reply).Items(); len(items) != len(names) {
				problem = "a server's reply to COMMAND INFO does not fit the question"
			} else {
				for i, item := range items {
					answers[i].Command = answers[i].Command.Merge(resp.Describe(item))
				}
				if !heard {
					heard, cancel = true, s.Later(patience, finish)
				}
			}
			if pending--; pending == 0 {
				finish()
			}
		})
	}
}
