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
p1     -      leader    3     current  -      -
p2     -      follower  2     behind   -      -
p3     -      follower  0     faulty   -      -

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

func TestStatusOfAReplicatedPool(t *testing.T) {
	document := plan.Document{Revision: 4, Text: `pools:
  pages: {protocol: memcached, replication: {factor: 2}, servers: [{name: a1, address: "a:1", zone: a}, {name: b1, address: "b:1", zone: b}]}`}
	pool := TableOf(fleet.Survey{Document: document}).Pools[0]
	p := &plan.Plan{Routing: document, Replication: plan.Replication{
		Monitor: "p1", Sweep: "x", Absences: []plan.Absence{{Store: pool.ServerID(0), State: plan.Refilling, Since: time.Unix(0, 0).UTC()}},
	}}
	member := plan.Member{ID: "p1", Level: plan.Level}
	member.Replicas.Down = append(member.Replicas.Down, pool.ServerID(1))
	member.Replicas.Refill = plan.RefillReport{Sweep: "x", Scanned: 50, Expected: 200, Copied: 40, Trouble: "b1 is silent"}
	const want = `Routing revision 4, plan 0, not settled.
Pool pages has factor 2: 100.0% of keys are short of replicas.
Refill: 25% done, 40 keys copied.

PROXY  ADMIN  ROLE    PLAN  STATE    REQ/S  ERR/S
p1     -      leader  0     current  -      -

POOL   SERVER  ADDRESS  ZONE  STATE      SHARE  REQ/S  ERR/S
pages  a1      a:1      a     refilling  -      -      -
pages  b1      b:1      b     failing    -      -      -

Problem: the refill is held up: b1 is silent
Problem: 100.0% of the keys of pool pages have no server in service
Problem: 100.0% of the keys of pool pages are short of replicas
Problem: server a1 of pool pages is refilling; it left service at 1970-01-01T00:00:00Z
Problem: server b1 of pool pages fails for 1 of 1 proxies
`
	if got := StatusOf(t.Context(), fleet.Survey{Document: document, Plan: p, Leader: "p1", Members: []plan.Member{member}}, 0).String(); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}
