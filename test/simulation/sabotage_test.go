package simulation

import (
	"bytes"
	"errors"
	"regexp"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/copies"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Each sabotage takes one safeguard out of the protocol, from outside.
var sabotages = map[string]func(s *scenario){
	"no barrier":                 func(s *scenario) { s.onLead = append(s.onLead, claimDrained) },
	"no placeholder":             func(s *scenario) { s.onSend = append(s.onSend, swapBlindly) },
	"no invalidation":            func(s *scenario) { s.onSend = append(s.onSend, misdirectClear) },
	"no look at the TTL":         func(s *scenario) { s.onSend = append(s.onSend, hideTTL) },
	"invalidation before write":  reorderWrites(clearFirst),
	"answer before invalidation": reorderWrites(answerFirst),
}

func TestBrokenProtocolsAreCaught(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		for name, sabotage := range sabotages {
			s := hotKeyScenario()
			sabotage(s)
			mustBreak(t, c, name, s)
		}
	})
}

func mustBreak(t *testing.T, c *cluster, name string, s *scenario) {
	const maxSeeds = 500
	var err error
	seed := luckySeeds[string(c.protocol)+": "+name]
	if seed != 0 {
		_, err = s.run(c, seed)
	}
	for next := uint64(1); err == nil && next <= maxSeeds; next++ {
		seed = next
		_, err = s.run(c, seed)
	}
	if broken, ok := errors.AsType[*brokenPromise](err); ok {
		t.Logf("%s: seed %d: %s", name, seed, broken.Anomaly)
	} else {
		t.Errorf("%s: no broken promise in %d seeds (error: %v)", name, seed, err)
	}
}

func claimDrained(_ *world, in *leader.Input) {
	for i := range in.Members {
		if in.Plan != nil {
			in.Members[i].Drained = in.Plan.Generation
		}
	}
}

var casOfSwap = regexp.MustCompile(`^(ms [^\r]*) C\d+`)

func swapBlindly(_ *world, c *call) {
	c.wire = casOfSwap.ReplaceAll(c.wire, []byte("$1"))
	c.wire = bytes.Replace(c.wire, []byte("~= ARGV[2]"), []byte("== 'never'"), 1) // of equal length
}

func misdirectClear(_ *world, c *call) {
	if clearCopy.Match(c.wire) {
		c.wire = bytes.Replace(c.wire, []byte("copy:"), []byte("none:"), 1)
	}
}

// shortLife matches what is left of shortTTL, in a reply to PTTL or to mg.
var shortLife = regexp.MustCompile(`^(:)1\d{6}\b|( t)1\d{3}\b`)

func hideTTL(_ *world, c *call) {
	done := c.done
	c.done = func(result stage.Result) {
		if !copyName.Match(c.wire) {
			result.Reply = shortLife.ReplaceAll(result.Reply, []byte("$1$2-1"))
		}
		done(result)
	}
}

// A writeOrder runs a write, given the owner and a way to run the real stage with
// something else in the owner's place.
type writeOrder func(op *stage.Op, done stage.Done, owner stage.Handler, over func(handlerFunc) stage.Handler)

func clearFirst(op *stage.Op, done stage.Done, owner stage.Handler, over func(handlerFunc) stage.Handler) {
	pretend := func(_ *stage.Op, done stage.Done) { done(stage.Result{}) }
	over(pretend).Handle(op, func(stage.Result) { owner.Handle(op, done) })
}

func answerFirst(op *stage.Op, done stage.Done, owner stage.Handler, over func(handlerFunc) stage.Handler) {
	tell := func(op *stage.Op, clearCopies stage.Done) {
		owner.Handle(op, func(result stage.Result) { clearCopies(result); done(result) })
	}
	over(tell).Handle(op, func(stage.Result) {})
}

func reorderWrites(order writeOrder) func(*scenario) {
	return func(s *scenario) {
		s.features = func(p *proxy) []stage.Feature { return []stage.Feature{reordered{p.copyFeature(), order}} }
	}
}

type reordered struct {
	stage.Feature
	order writeOrder
}

func (r reordered) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	genuine := r.Feature.Bind(env, view, pool, next)
	if genuine == nil {
		return nil
	}
	return rerouted{genuine, func(op *stage.Op, done stage.Done) {
		if op.Command.Is(protocol.Write) {
			r.order(op, done, next, func(owner handlerFunc) stage.Handler {
				return copies.NewTracker("").Feature().Bind(env, view, pool, owner)
			})
		} else {
			genuine.Handle(op, done)
		}
	}}
}

type handlerFunc func(*stage.Op, stage.Done)

func (f handlerFunc) Handle(op *stage.Op, done stage.Done) { f(op, done) }

type rerouted struct {
	stage.Stage
	handle handlerFunc
}

func (r rerouted) Handle(op *stage.Op, done stage.Done) { r.handle(op, done) }
