// Package overview describes a fleet to its operator: proxies, servers and hot
// keys, as tables or JSON.
package overview

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Status is a whole fleet.
type Status struct {
	RoutingRevision int64  `json:"routing_revision"` // in force
	StoredRevision  int64  `json:"stored_revision"`
	Settled         bool   `json:"settled"`
	RoutingError    string `json:"routing_error"`

	Plan    int64          `json:"plan"`
	Reshard *admin.Reshard `json:"reshard,omitempty"`
	Proxies []Proxy        `json:"proxies"`
	Servers []Server       `json:"servers"`

	Replicated []ReplicatedPool `json:"replicated,omitempty"`
	Refill     *admin.Refill    `json:"refill,omitempty"`
	Upgrade    *admin.Upgrade   `json:"upgrade,omitempty"`

	// Problems is empty if all is well.
	Problems []string `json:"problems"`
}

// Proxy is one member.
type Proxy struct {
	ID     string `json:"id"`
	Host   string `json:"host"`
	Admin  string `json:"admin"`
	Leader bool   `json:"leader"`
	// Plan is the newest that it has drained.
	Plan  int64  `json:"plan"`
	State string `json:"state"` // current, behind or faulty
	// Outdated is set if it runs an earlier release.
	Outdated bool `json:"outdated,omitempty"`
	// Load is nil if it was not measured, and LoadError says why if that was tried.
	Load      *Load  `json:"load"`
	LoadError string `json:"load_error,omitempty"`
}

// Server is one backend.
type Server struct {
	Pool string `json:"pool"`
	Name string `json:"name"`
	// Address is empty if the proxies find it out for themselves.
	Address string `json:"address"`
	Zone    string `json:"zone,omitempty"`
	// State is up, unknown, failing, or the state of its outage or absence.
	State string `json:"state"`
	// Load is summed over the proxies that were measured, and nil if none was.
	Load *Load `json:"load"`
}

// Load is the traffic to servers in a second.
type Load struct {
	Requests float64 `json:"requests"`
	Errors   float64 `json:"errors"`
}

func (l *Load) plus(m admin.Load) *Load {
	sum := cmp.Or(l, &Load{})
	return &Load{sum.Requests + m.Requests, sum.Errors + m.Errors}
}

// StatusOf describes a fleet. Unless window is 0, it measures load over that
// time at the admin ports that it can reach.
func StatusOf(ctx context.Context, survey fleet.Survey, window time.Duration) Status {
	p := cmp.Or(survey.Plan, &plan.Plan{})
	s := Status{
		RoutingRevision: p.Routing.Revision, StoredRevision: survey.Document.Revision, Plan: p.Generation.Number,
		Settled: survey.Settled(), Reshard: admin.DescribeReshard(p, survey.Members), Refill: admin.DescribeRefill(p, survey.Members),
		Upgrade: admin.DescribeUpgrade(survey), Proxies: []Proxy{}, Servers: []Server{}, Problems: []string{},
	}
	if len(survey.Members) == 0 {
		s.problem("no proxy is running")
	}
	if p.Rejection != nil {
		s.RoutingError = p.Rejection.Cause
		s.problem("the stored document is rejected: %s", s.RoutingError)
	}
	if why := admin.DescribeWait(survey); why != "" {
		s.problem("the stored document waits: %s", why)
	}
	for _, r := range admin.DescribeDiscovery(survey) {
		if r.Problem != "" {
			s.problem("pool %q does not follow DNS: %s", r.Pool, r.Problem)
		}
	}
	if s.Reshard != nil && s.Reshard.Progress.Trouble != "" {
		s.problem("the reshard is held up: %s", s.Reshard.Progress.Trouble)
	}
	if s.Refill != nil && s.Refill.Trouble != "" {
		s.problem("the refill is held up: %s", s.Refill.Trouble)
	}
	for _, entry := range survey.Unfenced() {
		s.problem("proxy %s has vanished, and the plan waits until half of these servers have a stamp that stops it: %v. "+
			"If they are gone and it is not running, use: cacheproxy forget %[1]s", entry.ID, entry.Witnesses)
	}
	measurements := make([]measurement, len(survey.Members))
	if window > 0 {
		measurements = measureAll(ctx, survey.Members, window)
	}
	for i := range survey.Members {
		member := &survey.Members[i]
		s.addProxy(member, member.ID == survey.Leader, p, measurements[i])
	}
	if table := TableOf(survey); table != nil {
		seen := observe(table, survey.Members, measurements)
		for _, pool := range table.DeclaredPools() {
			if pool.Undiscovered() {
				continue
			}
			s.addReplication(pool, p, survey.Members)
			s.addServers(pool, p, seen[pool.Name])
		}
	}
	return s
}

// TableOf returns the table in force, or else the stored one, or else nil.
func TableOf(survey fleet.Survey) *routing.Table {
	p := cmp.Or(survey.Plan, &plan.Plan{})
	return leader.Parse(cmp.Or(p.Routing, survey.Document)).Table.Identify(p.Identities)
}

func (s *Status) problem(format string, args ...any) {
	s.Problems = append(s.Problems, fmt.Sprintf(format, args...))
}

func (s *Status) addProxy(member *plan.Member, leads bool, p *plan.Plan, m measurement) {
	proxy := Proxy{ID: member.ID, Host: member.Host, Admin: member.Admin, Leader: leads, Plan: member.Drained.Number, State: "current", Outdated: member.Outdated()}
	switch {
	case member.Fault != "":
		proxy.State = "faulty"
		s.problem("proxy %s: %s", member.ID, member.Fault)
	case member.Drained != p.Generation:
		proxy.State = "behind"
	}
	if m.err != nil {
		proxy.LoadError = m.err.Error()
	} else if m.servers != nil {
		proxy.Load = &Load{}
	}
	for _, server := range m.servers {
		proxy.Load = proxy.Load.plus(server)
	}
	s.Proxies = append(s.Proxies, proxy)
}

// An observation is what the proxies together say of one server.
type observation struct {
	load    *Load
	failing int // proxies whose breaker is open
}

// observe groups by pool, then by server.
func observe(table *routing.Table, members []plan.Member, measurements []measurement) map[string]map[string]observation {
	pools := map[string]map[string]observation{}
	note := func(name plan.ServerName, edit func(*observation)) {
		if pools[name.Pool] == nil {
			pools[name.Pool] = map[string]observation{}
		}
		seen := pools[name.Pool][name.Server]
		edit(&seen)
		pools[name.Pool][name.Server] = seen
	}
	for i, m := range measurements {
		for name, server := range m.servers {
			note(name, func(s *observation) {
				if s.load = s.load.plus(server); server.BreakerOpen {
					s.failing++
				}
			})
		}
		if m.servers == nil {
			for _, name := range downIn(table, &members[i]) {
				note(name, func(s *observation) { s.failing++ })
			}
		}
	}
	return pools
}

// addServers lists a pool's own servers, then those that only the proxies know
// of: a Cluster's nodes, replicas, and the other side of a reshard.
func (s *Status) addServers(pool *routing.Pool, p *plan.Plan, seen map[string]observation) {
	var servers []Server
	others := maps.Clone(seen)
	if !pool.IsCluster() || len(seen) == 0 {
		for _, server := range pool.Servers {
			if pool.Managed() {
				server.Address = ""
			}
			servers = append(servers, Server{Name: server.Name, Address: server.Address, Zone: server.Zone})
			delete(others, server.Name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(others)) {
		servers = append(servers, Server{Name: name})
	}
	for _, server := range servers {
		observed := seen[server.Name]
		server.Pool, server.Load = pool.Name, observed.load
		var absence *plan.Absence
		if i := pool.ServerNamed(server.Name); i >= 0 {
			absence = p.Replication.Absence(pool.ServerID(i))
		}
		switch outage := p.Outage(pool.Name, server.Name); {
		case absence != nil:
			server.State = string(absence.State)
			s.problem("server %s of pool %s is %s; it left service at %s", server.Name, pool.Name, absence.State, absence.Since.Format(time.RFC3339))
		case outage != nil:
			server.State = string(outage.State)
			s.problem("server %s of pool %s is %s since %s%s%s", server.Name, pool.Name, outage.State,
				outage.Since.Format(time.RFC3339), prefixed(": ", outage.LostTrack), prefixed("; ", outage.Trouble))
		case observed.failing > 0:
			server.State = "failing"
			s.problem("server %s of pool %s fails for %d of %d proxies", server.Name, pool.Name, observed.failing, len(s.Proxies))
		case observed.load != nil, (pool.Failover != nil || pool.Replication != nil) && len(s.Proxies) > 0: // such a pool reports failures to etcd
			server.State = "up"
		default:
			server.State = "unknown"
		}
		s.Servers = append(s.Servers, server)
	}
}

func prefixed(prefix, text string) string {
	if text == "" {
		return ""
	}
	return prefix + text
}
