package chaos

import (
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/test/history"
)

func TestAReplicatedKeyMayMissOnlyWithAllItsServersLost(t *testing.T) {
	t.Parallel()
	document := plan.Document{Revision: 1, Text: `pools: {main: {protocol: memcached, replication: {factor: 2},
  servers: [{name: a, address: "unix:/s0"}, {name: b, address: "unix:/s1"}]}}`}
	whole := publish(t, 0, &plan.Plan{Routing: document})
	in := func(at int, states ...plan.ReplicaState) published {
		p := &plan.Plan{Routing: document}
		for i, state := range states {
			if state != plan.InService {
				p.Replication.Absences = append(p.Replication.Absences, plan.Absence{Store: whole.Table.Pool(homePool).ServerID(i), State: state})
			}
		}
		return publish(t, at, p)
	}
	kill := func(server string, at int) event {
		return event{server, time.Duration(at) * time.Second, time.Duration(at) * time.Second}
	}
	for name, c := range map[string]struct {
		plans   []published
		kills   []event
		excused bool
	}{
		"one is out":                     {[]published{in(2, plan.Out)}, nil, false},
		"one is killed":                  {nil, []event{kill("s0", 2)}, false},
		"the other is killed":            {nil, []event{kill("s1", 2)}, false},
		"both are killed":                {nil, []event{kill("s0", 2), kill("s1", 3)}, true},
		"both are killed too late":       {nil, []event{kill("s0", 2), kill("s1", 9)}, false},
		"both are out":                   {[]published{in(2, plan.Out, plan.Out)}, nil, true},
		"one dies in the other's refill": {[]published{in(2, plan.Refilling)}, []event{kill("s1", 3)}, true},
		"one dies after it":              {[]published{in(3, plan.Out), in(4, plan.Refilled)}, []event{kill("s0", 2), kill("s1", 5)}, false},
	} {
		seen := twoRounds(t)
		seen.plans, seen.emptied = slices.Concat([]published{whole}, c.plans), c.kills
		v := judge([]op{wrote("a", 1), saw("", 7)}, seen)
		if excused := len(v.violations) == 0; excused != c.excused {
			t.Errorf("%s: got %v", name, v.violations)
		}
		if v = judge([]op{wrote("a", 0), wrote("b", 1), saw("a", 7)}, seen); len(v.violations) != 1 || v.violations[0].Anomaly != history.Stale {
			t.Errorf("%s: a stale read gave %v", name, v.violations)
		}
	}
}
