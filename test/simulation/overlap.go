package simulation

import (
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	// overlapServers is four for the main pool, and the gutter.
	overlapServers = 5
	// maxHealingMoves is far more than two reshards and a few recoveries need.
	maxHealingMoves = 200_000
)

// overlapScenario has hot keys and reshards, and with faults also failover.
func overlapScenario(faults bool) *scenario {
	s := &scenario{
		features: func(p *proxy) []stage.Feature {
			return []stage.Feature{p.copyFeature(), movers(p), p.tracker.Feature()}
		},
		setUp: setUpOverlap,
		steps: 5000,
		// A moved key's TTL would shrink by the modelled clock, and then run out by the real one.
		ttls:       []time.Duration{0},
		briskClock: true,
		moves: slices.Concat(reshardEdits[:1], sweepMoves, []move{
			{weight: 1, play: changeLoad, optional: true},
			{weight: 1, play: editHotKeys, optional: true},
			{weight: 1, play: evictCopy, optional: true},
			{weight: 2, play: startIncrement},
			{weight: 3, play: startWrite, optional: true},
		}),
		onSend: []func(*world, *call){watchCopies},
		finish: heal,
	}
	if faults {
		s.moves = slices.Concat(s.moves, reshardEdits[1:], faultMoves, outageFaults, outageMoves, stuckCopyMoves)
	}
	return s
}

func setUpOverlap(w *world) {
	addrs := w.addrs()
	main := testbed.Pool{Name: poolName, Protocol: string(w.protocol), Servers: addrs[:overlapServers-1]}
	w.store.others = []testbed.Pool{{Name: "gutter", Protocol: main.Protocol, Servers: addrs[overlapServers-1:], Settings: []string{"placement: rendezvous"}}}
	w.store.weights = []int{1, 1, 1, 0}
	w.edit(main.With("placement: rendezvous", "strays: delete",
		fmt.Sprintf("failover: {to: %s, ttl: 20h, on_lost_track: %s, max_keys: %s}",
			w.anyOf([]string{"gutter", "next"}), w.anyOf([]string{"hold", "flush"}), w.anyOf([]string{"1", "100", "100"})),
	).With(hotKeySettings("copy", keys[:w.random.IntN(len(keys)+1)])...))
}

// heal ends all faults. Every reshard and outage must then end too, and each key
// is read once more.
func heal(w *world) error {
	for _, s := range w.servers {
		s.hung = false
	}
	for _, l := range w.links() {
		l.stalled, l.down = false, false
	}
	moves := slices.Concat(sweepMoves, outageMoves, w.replication.agents, []move{
		{play: lead}, {play: refreshLeader}, {play: deliverPlan}, {play: reportDrain}, {play: fireTimer}, {play: expireLease},
		{play: deliverRequest}, {play: deliverReply}, {play: deliverStray}, {play: reportCopies},
	})
	for n := 0; !w.atRest(); n++ {
		if n == maxHealingMoves {
			return fmt.Errorf("the fleet never came to rest; its plan is%s\n%s", describe(w.store.newest().Plan), w.stepsBefore(w.now, 40))
		}
		w.now += 100 * time.Microsecond
		moves[w.random.IntN(len(moves))].play(w)
	}
	for _, key := range keys {
		w.start(history.Op{Kind: history.Read, Key: key}, w.reads(key)[0])
	}
	startIncrement(w)
	return nil
}

func (w *world) atRest() bool {
	view := w.store.newest()
	return view != nil && view.Change == nil && len(view.Plan.Outages) == 0 && w.replicasAtRest() && view.Plan.Handled(w.store.document.Document) &&
		view.Plan.DrainedBy(w.store.members) && len(w.requests) == 0
}
