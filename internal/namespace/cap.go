package namespace

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Redis has many ways to make a key, and to lengthen or remove its expiry. Rather than
// know each, the last stage follows any write with a cap on its keys' lives, in one
// transaction, so a connection that breaks leaves both or neither.
type caps struct{}

// Bind implements stage.Feature.
func (caps) Bind(env stage.Env, _ *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	if pool.Protocol != protocol.Redis || len(pool.Namespaces) == 0 {
		return nil
	}
	return &capper{env: env, rules: pool.Namespaces, next: next}
}

// Report implements stage.Feature.
func (caps) Report(*stats.Sheet) {}

type capper struct {
	env   stage.Env
	rules routing.Namespaces
	next  stage.Handler
}

// Screen implements stage.Stage. The renamer has claimed all that concerns this stage.
func (*capper) Screen(*stage.Access) stage.Verdict { return stage.Pass }

// Handle implements stage.Handler.
func (c *capper) Handle(op *stage.Op, done stage.Done) {
	switch caps := c.capsFor(op); {
	case len(caps) == 0:
		c.next.Handle(op, done)
	case op.Client.Waiter != nil: // in a transaction it would not wait
		c.oneByOne(op, caps, done)
	default:
		c.together(op, caps, done)
	}
}

// capsFor returns the requests that must follow op.
func (c *capper) capsFor(op *stage.Op) (caps [][]byte) {
	if !op.Command.Is(protocol.Write) || op.Command.Is(protocol.Delete) || op.Prelude > 0 && !resp.IsTransaction(op.Wire) {
		return nil
	}
	keys := op.Keys
	if len(keys) > 1 {
		keys = slices.CompactFunc(slices.SortedFunc(slices.Values(keys), bytes.Compare), bytes.Equal)
	}
	for _, key := range keys {
		base, version := protocol.CutVersion(key)
		if version == nil || string(version) == protocol.VersionRecord {
			continue
		}
		_, rule := c.rules.Of(base)
		if rule == nil || op.Prelude == 0 && slices.EqualFunc(resp.LimitSet(op.Args, rule.MaxTTL), op.Args, bytes.Equal) {
			continue
		}
		caps = append(caps, resp.AppendCap(nil, key, rule.MaxTTL))
	}
	return caps
}

var cappedWrite = &protocol.Command{Name: "exec", Traits: protocol.Write}

func (c *capper) together(op *stage.Op, caps [][]byte, done stage.Done) {
	isTransaction := op.Prelude > 0
	capped := &stage.Op{
		Route: op.Route, Client: op.Client, Command: cappedWrite, Keys: op.Keys,
		Wire: resp.Extend(op.Wire, isTransaction, slices.Concat(caps...)), Prelude: op.Prelude + len(caps),
	}
	if !isTransaction {
		capped.Prelude += 2 // MULTI, and the write
	}
	c.next.Handle(capped, func(result stage.Result) {
		items := resp.Value(result.Reply).Items()
		switch own := len(items) - len(caps); {
		case !isTransaction && result.Failed && bytes.HasPrefix(result.Reply, []byte("-EXECABORT")):
			// Nothing ran. Alone, the write draws the server's own words, or is one that a full server takes.
			c.oneByOne(op, caps, done)
			return
		case own < 0 || own == 0 && !isTransaction: // it failed, or a watched key had changed
		case isTransaction:
			result.Reply = append(resp.AppendArray(nil, own), slices.Concat(items[:own]...)...)
		default:
			result.Reply, result.Failed = items[0], items[0].Err() != nil
		}
		done(result)
	})
}

// oneByOne answers with the write's reply whatever becomes of the caps, since that may
// hold an element which the server no longer has.
func (c *capper) oneByOne(op *stage.Op, caps [][]byte, done stage.Done) {
	c.next.Handle(op, func(result stage.Result) {
		if result.Err != nil || result.Failed || resp.Value(result.Reply).IsNull() {
			done(result)
			return
		}
		result.Reply = bytes.Clone(result.Reply)
		left := len(caps)
		for _, wire := range caps {
			step := c.env.Derive(op, wire)
			step.Client = stage.Client{}
			c.next.Handle(step, func(stage.Result) {
				if left--; left == 0 {
					done(result)
				}
			})
		}
	})
}
