package simulation

import (
	"bytes"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/history"
)

// fillScenario has memcached moves whose fills fail, die and come late.
func fillScenario() *scenario {
	s := overlapScenario(false)
	features := s.features
	s.features = func(p *proxy) []stage.Feature { return features(p)[1:] } // without copies of hot keys
	s.steps, s.moves = 1, nil
	s.finish = func(w *world) error {
		for range 6 {
			if err := strikeBeforeSwitch(w); err != nil {
				return err
			}
		}
		return nil
	}
	return s
}

// strikeBeforeSwitch takes one edit through. Writes race once the sweep is over, so
// that nothing makes up for a mistake, and late requests land after the switch.
func strikeBeforeSwitch(w *world) error {
	swept := func() bool { r := w.store.newest().Plan.Reshard; return r != nil && r.Swept }
	if err := w.runUntil(w.atRest); err != nil {
		return err
	}
	for len(w.proxies) < 3 {
		joinProxy(w)
	}
	// The server of the key that most requests use goes, and any other is back.
	w.store.weights = []int{1, 1, 1, 1}
	w.store.weights[slices.Index(w.servers, w.owner(w.store.newest(), keys[w.keyHabit%len(keys)]))] = 0
	w.edit(w.store.pool)
	if err := w.runUntil(func() bool { return swept() || w.atRest() }); err != nil {
		return err
	}
	// Each write gets as far as its swap, unless it is struck on the way.
	for range 1 + w.random.IntN(3) {
		_ = !w.oneIn(3) && startWrite(w) || startDelete(w)
		strikeAt := []*regexp.Regexp{placeholderSent, swapSent, nil, nil}[w.random.IntN(4)]
		for deliverReply(w) || deliverRequest(w) {
			w.now += time.Microsecond
			if l, ok := w.linkWith(strikeAt); ok {
				w.strike(l)
			} else if l, ok := w.linkWith(swapSent); ok {
				l.stalled = true
			}
		}
		// A read shows that it came before the next, though it is not answered yet.
		for startRead(w); deliverReply(w) || deliverRequest(w); {
			w.now += time.Microsecond
		}
		w.now += time.Microsecond
	}
	if err := w.runUntil(w.atRest); err != nil {
		return err
	}
	for deliverStray(w) {
	}
	for _, key := range keys {
		w.start(history.Op{Kind: history.Read, Key: key}, w.reads(key)[0])
	}
	return w.runUntil(w.atRest)
}

// runUntil lets time pass only when the fleet has stopped to wait for it.
func (w *world) runUntil(done func() bool) error {
	moves := slices.Concat(sweepMoves[:1], networkMoves[:2], []move{
		{play: lead}, {play: refreshLeader}, {play: deliverPlan}, {play: reportDrain}, {play: expireLease},
	})
	for _, l := range w.links() {
		l.stalled = false
	}
	for n, idle := 0, 0; !done(); n++ {
		if n == maxHealingMoves {
			return fmt.Errorf("the fleet is stuck; its plan is%s\n%s", describe(w.store.newest().Plan), w.stepsBefore(w.now, 40))
		}
		steps := len(w.steps)
		w.now += time.Microsecond
		moves[w.random.IntN(len(moves))].play(w)
		if idle++; len(w.steps) > steps {
			idle = 0
		} else if idle == 100 {
			w.now, idle = w.now+plan.PlaceholderLife, 0
		}
	}
	return nil
}

var swapSent = regexp.MustCompile(`^ms `)

func (w *world) linkWith(request *regexp.Regexp) (*link, bool) {
	carries := func(c *call) bool { return request != nil && request.Match(c.wire) }
	return pick(w, w.links(), func(l *link) bool { return !l.stalled && slices.ContainsFunc(l.requests, carries) })
}

// strike breaks a link, or kills its proxy.
func (w *world) strike(l *link) {
	if len(w.proxies) > 1 && w.oneIn(2) {
		w.seen["killed proxy"]++
		w.remove(l.proxy)
	} else {
		w.fail(l, false)
	}
}

var fillSabotages = map[string]func(s *scenario){
	"no wait for failed fills":      func(s *scenario) { s.onLead = append(s.onLead, hideFailedFills) },
	"no wait for proxies that left": func(s *scenario) { s.onLead = append(s.onLead, hideDepartures) },
	"no date on a placeholder":      func(s *scenario) { s.onSend = append(s.onSend, expireFromArrival) },
	"no token":                      func(s *scenario) { s.onSend = append(s.onSend, swapBlindly) },
	"no second try":                 passSwaps(func(r stage.Result) bool { return bytes.HasPrefix(r.Reply, []byte("EX")) }),
	"no error for a failed fill":    passSwaps(func(r stage.Result) bool { return r.Err != nil }),
}

func TestMemcachedFills(t *testing.T) {
	t.Parallel()
	explore(t, startCluster(t, memcachedDialect), fillScenario(), *seeds/4,
		"switch of tables", "failed fill", "killed proxy", "late request")
}

func TestBrokenFillsAreCaught(t *testing.T) {
	t.Parallel()
	c := startCluster(t, memcachedDialect)
	for _, name := range slices.Sorted(maps.Keys(fillSabotages)) {
		s := fillScenario()
		fillSabotages[name](s)
		t.Run(name, func(t *testing.T) { mustBreak(t, c, name, s) })
	}
}

func hideFailedFills(_ *world, in *leader.Input) {
	for i := range in.Members {
		in.Members[i].FillFailure = plan.FillFailure{}
	}
}

func hideDepartures(_ *world, in *leader.Input) {
	if in.Plan != nil {
		p := *in.Plan
		p.Stability, in.Plan = plan.Stability{Fleet: p.Stability.Fleet}, &p
	}
}

func expireFromArrival(_ *world, c *call) {
	c.wire = placeholderDate.ReplaceAll(c.wire, []byte("${1}3"))
}

// passSwaps has some swaps pass for successes.
func passSwaps(which func(stage.Result) bool) func(*scenario) {
	return func(s *scenario) {
		s.onSend = append(s.onSend, func(_ *world, c *call) {
			if done := c.done; casOfSwap.Match(c.wire) {
				c.done = func(result stage.Result) {
					if which(result) {
						result = stage.Result{Reply: []byte("HD\r\n")}
					}
					done(result)
				}
			}
		})
	}
}
