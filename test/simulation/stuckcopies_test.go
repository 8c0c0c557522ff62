package simulation

import (
	"regexp"
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/history"
)

func TestStuckCopies(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		for _, heard := range []bool{true, false} {
			explore(t, c, stuckCopyScenario(heard), max(5, *seeds/5), "hotkey_copy_hits_total", "write acknowledged without a copy's server")
		}
	})
}

func TestStuckCopiesNeedEveryStep(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		for name, sabotage := range map[string]struct {
			heard bool
			apply func(*scenario)
		}{
			"no wait for a stuck copy":      {true, func(s *scenario) { s.onSend = append(s.onSend, pretendCleared) }},
			"no wait for the other proxies": {true, func(s *scenario) { s.onLead = append(s.onLead, claimApplied) }},
			"no wait past retiring": {true, func(s *scenario) {
				s.features = func(p *proxy) []stage.Feature { return []stage.Feature{forgetsRetiring{p.copyFeature()}} }
			}},
			"fills heed no tombstone":         {false, func(s *scenario) { s.onSend = append(s.onSend, hideTombstone) }},
			"no wait for a tombstone to age":  {false, func(s *scenario) { s.onSend = append(s.onSend, ageTombstone) }},
			"no check that a tombstone stays": {false, func(s *scenario) { s.onSend = append(s.onSend, imagineTombstone) }},
		} {
			s := stuckCopyScenario(sabotage.heard)
			sabotage.apply(s)
			mustBreak(t, c, name, s)
		}
	})
}

func pretendCleared(_ *world, c *call) {
	if clearCopy.Match(c.wire) {
		c.rewriteReply(func(stage.Result) stage.Result { return stage.Result{} })
	}
}

func claimApplied(_ *world, in *leader.Input) {
	for i := range in.Members {
		if in.Plan != nil {
			in.Members[i].Copies.Applied = in.Plan.Generation
		}
	}
}

// forgetsRetiring takes a stuck copy for gone as soon as it is retiring.
type forgetsRetiring struct{ stage.Feature }

func (f forgetsRetiring) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	seen, p := *view, *view.Plan
	seen.Plan, p.HotKeys = &p, slices.Clone(p.HotKeys)
	for i, key := range p.HotKeys {
		p.HotKeys[i].Copies = slices.DeleteFunc(slices.Clone(key.Copies), func(c plan.Copy) bool { return c.State == plan.CopyRetiring })
	}
	return f.Feature.Bind(env, &seen, pool, next)
}

var (
	asksTombstone = regexp.MustCompile(`^(mg |\*2\r\n\$4\r\nPTTL\r\n\$\d+\r\n)` + protocol.ReservedPrefix + "bar:")
	noTombstone   = map[protocol.Name]string{protocol.Redis: ":-2\r\n", protocol.Memcached: "EN\r\n"}
	oldTombstone  = map[protocol.Name]string{protocol.Redis: ":1\r\n", protocol.Memcached: "HD t1\r\n"}
)

// misreportTombstone tells fills, or else writes, something else of a tombstone that is there, or
// else of one that is not.
func misreportTombstone(w *world, c *call, toFills, ifRaised bool, reply string) {
	if !asksTombstone.Match(c.wire) || toFills != (c.cause.Kind == history.Read) {
		return
	}
	c.rewriteReply(func(result stage.Result) stage.Result {
		if result.Err == nil && ifRaised == (string(result.Reply) != noTombstone[w.protocol]) {
			result.Reply = []byte(reply)
		}
		return result
	})
}

func hideTombstone(w *world, c *call) { misreportTombstone(w, c, true, true, noTombstone[w.protocol]) }
func ageTombstone(w *world, c *call)  { misreportTombstone(w, c, false, true, oldTombstone[w.protocol]) }
func imagineTombstone(w *world, c *call) {
	misreportTombstone(w, c, false, false, oldTombstone[w.protocol])
}

// rewriteReply edits what a proxy hears in answer to a call.
func (c *call) rewriteReply(edit func(stage.Result) stage.Result) {
	done := c.done
	c.done = func(result stage.Result) { done(edit(result)) }
}
