package simulation

import (
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// restartScenario has Redis sweeps start over, which excuses nothing.
func restartScenario() *scenario {
	s := overlapScenario(false)
	features := s.features
	s.features = func(p *proxy) []stage.Feature { return features(p)[1:] } // with no copies
	// The fleet is brisk, so that a run has many moves.
	s.moves = slices.Concat(sweepMoves, sweepMoves, fleetMoves[:4], fleetMoves[:4], fleetMoves[:4], []move{
		{weight: 20, play: editServers}, {weight: 8, play: loseConnection},
		{weight: 20, play: startWrite}, {weight: 10, play: startDelete}, {weight: 5, play: startIncrement},
	})
	s.steps = 2000
	return s
}

// slowPlansScenario has proxies go on writing well after others have begun to hold.
func slowPlansScenario() *scenario {
	s := restartScenario()
	s.moves = slices.Concat(sweepMoves, sweepMoves, fleetMoves[:2], fleetMoves[:2], []move{{weight: 20, play: editServers}, {weight: 30, play: startWrite}})
	return s
}

func TestRedisMovesNeedEachOfTheirSteps(t *testing.T) {
	t.Parallel()
	c := startCluster(t, redisDialect)
	explore(t, c, restartScenario(), *seeds/8, "copying started over", "switch of tables")

	for name, sabotage := range map[string]followerSabotage{
		"no tracking":                {word: "BCAST", sentAs: "OPTIN"},
		"no fence":                   {word: "WATCH", sentAs: "TOUCH"},
		"earlier copies are trusted": {keepsCopies: true},
	} {
		s := restartScenario()
		s.follower = sabotage
		mustBreak(t, c, name, s)
	}

	s := slowPlansScenario()
	s.follower.skipsLastRound = true
	mustBreak(t, c, "no last copies", s)

	s = slowPlansScenario()
	s.onLead = append(s.onLead, func(w *world, in *leader.Input) {
		if in.Plan != nil && in.Plan.Reshard != nil && in.Plan.Reshard.Phase == plan.PhaseHold {
			claimDrained(w, in)
		}
	})
	mustBreak(t, c, "no barrier in the hold", s)
}
