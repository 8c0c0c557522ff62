package failover

import (
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func startAgent(t *testing.T) *agent {
	a := newAgent(feature.Host{Log: zap.NewNop(), AttachedUntil: time.Now})
	t.Cleanup(func() {
		a.stop()
		a.running.Wait()
	})
	return a
}

func documentOf(pools ...testbed.Pool) plan.Document {
	return plan.Document{Revision: 1, Text: testbed.Routing(pools...)}
}

func compile(t *testing.T, p *plan.Plan) *plan.View {
	t.Helper()
	view, err := plan.Compile(p, nil)
	if err != nil {
		t.Fatal(err)
	}
	return view
}

func TestEveryProbeWaitsForItsPoolsTimeout(t *testing.T) {
	t.Parallel()
	primary, replica, added := testbed.FreeAddr(t), testbed.FreeAddr(t), testbed.FreeAddr(t)
	view := compile(t, &plan.Plan{
		Routing: documentOf(testbed.RedisPool("main", primary)),
		Reshard: &plan.Reshard{Other: documentOf(testbed.RedisPool("main", primary, added)), Homes: []string{"main"}, Phase: plan.PhaseChecking},
	})
	main := view.Table.Pool("main")
	main.Servers[0].Replicas = []routing.Replica{{Address: replica}}
	a := startAgent(t)
	a.follow(view, nil)
	for name, target := range map[string]pool.Target{
		"primary": pool.TargetOf(main, 0), "replica": pool.ReplicaOf(main, 0, replica), "destination": pool.TargetOf(view.Change.New.Pool("main"), 1),
	} {
		if timeout := time.Duration(a.breaker(target).(*monitor).timeout.Load()); timeout != main.Timeout {
			t.Errorf("a probe of the %s waits %v, want %v", name, timeout, main.Timeout)
		}
	}
}

// The event loops get a plan before the agent does, so they may take up a server
// again while the agent still acts on the plan that dropped it.
func TestBreakerWorksForAServerThatLeavesAndReturns(t *testing.T) {
	t.Parallel()
	stays, returns := testbed.Redis(t), testbed.Redis(t)
	with := compile(t, &plan.Plan{Routing: documentOf(testbed.RedisPool("main", stays.Addr, returns.Addr))})
	without := compile(t, &plan.Plan{Routing: documentOf(testbed.RedisPool("main", stays.Addr))})
	a := startAgent(t)
	a.follow(with, nil)
	a.follow(without, nil)
	breaker := a.breaker(pool.TargetOf(with.Table.Pool("main"), 1))
	a.settle(without)
	a.follow(with, nil)

	returns.Kill()
	testbed.Eventually(t, "the breaker to open", func() bool {
		breaker.Failed()
		return breaker.Open()
	})

	a.follow(without, nil)
	a.settle(without)
	testbed.Eventually(t, "the probes to stop", func() bool { return !breaker.Open() })
	if a.follow(without, nil); len(a.monitors) != 1 {
		t.Errorf("%d servers are remembered", len(a.monitors))
	}
}
