package overview

import (
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

func TestStatusOfATroubledFleet(t *testing.T) {
	document := plan.Document{Revision: 4, Text: `pools:
  main: {protocol: redis, failover: {to: next}, servers: [{name: a, address: "a:1"}, {name: b, address: "b:1"}, {name: c, address: "c:1"}]}
  pages: {protocol: memcached, servers: [{name: m, address: "m:1"}]}`}
	now := plan.Generation{Number: 3}
	survey := fleet.Survey{
		Document: plan.Document{Revision: 9, Text: "bad"}, Leader: "p1",
		Plan: &plan.Plan{
			Generation: now, Routing: document, Rejection: &plan.Rejection{Cause: "bad\x1b[2J"},
			Outages: []plan.Outage{{Pool: "main", Server: "b", State: plan.OutageHeld, Since: time.Unix(0, 0).UTC(), LostTrack: "p9 left"}},
		},
		// No admin address, so nothing is contacted.
		Members: []plan.Member{
			{ID: "p1", Level: plan.Level, Drained: now, FeatureReports: plan.FeatureReports{Failover: plan.FailoverReport{Down: []plan.ServerName{{Pool: "main", Server: "c"}}}}},
			{ID: "p2", Level: plan.Level, Drained: plan.Generation{Number: 2}},
			{ID: "p3", Level: plan.Level, Fault: "too old"},
		},
	}
	const want = `Routing revision 4, plan 3, not settled.
Revision 9 is stored and not in force.

PROXY  ADMIN  ROLE      PLAN  STATE    REQ/S  ERR/S
p1            leader    3     current  -      -
p2            follower  2     behind   -      -
p3            follower  0     faulty   -      -

POOL   SERVER  ADDRESS  STATE    SHARE  REQ/S  ERR/S
main   a       a:1      up       -      -      -
main   b       b:1      held     -      -      -
main   c       c:1      failing  -      -      -
pages  m       m:1      unknown  -      -      -

Load and health leave out 3 of 3 proxies, such as p1: its record has no admin address.
Problem: the stored document is rejected: bad\x1b[2J
Problem: proxy p3: too old
Problem: server b of pool main is held since 1970-01-01T00:00:00Z: p9 left
Problem: server c of pool main fails for 1 of 3 proxies
`
	if got := StatusOf(t.Context(), survey, time.Millisecond).String(); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}
