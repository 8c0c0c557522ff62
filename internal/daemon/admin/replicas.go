package admin

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/replica"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// Replication is how a replicated pool stands.
type Replication struct {
	Factor int `json:"factor"`
	// Short is the share of the keys that lack a server, and Lost of those that have none.
	Short float64 `json:"short"`
	Lost  float64 `json:"lost"`
	// Unsynced is set until the keys that the pool began with are on all their servers.
	Unsynced bool `json:"unsynced"`
}

// DescribeReplication returns nil unless the pool is replicated.
func DescribeReplication(p *plan.Plan, members []plan.Member, pool *routing.Pool) *Replication {
	if pool.Replication == nil {
		return nil
	}
	r := &Replication{Factor: pool.Replication.Factor, Unsynced: slices.Contains(p.Replication.Unsynced, pool.Name)}
	r.Short, r.Lost = replica.Shortfall(&p.Replication, pool, monitorsReport(p, members).Down)
	return r
}

// monitorsReport is that of the proxy that reaches the most servers, or zero if it has gone.
func monitorsReport(p *plan.Plan, members []plan.Member) plan.ReplicaReport {
	if i := slices.IndexFunc(members, func(m plan.Member) bool { return m.ID == p.Replication.Monitor }); i >= 0 {
		return members[i].Replicas
	}
	return plan.ReplicaReport{}
}

// Refill is a sweep under way that brings keys to their replicas.
type Refill struct {
	Proxy string `json:"proxy"`
	// Progress is an estimate, from 0 to 1.
	Progress float64 `json:"progress"`
	Scanned  int64   `json:"keys_scanned"`
	Copied   int64   `json:"keys_copied"`
	// Trouble is a failure that it is trying to get past.
	Trouble string `json:"trouble,omitempty"`
}

// DescribeRefill returns nil if there is none.
func DescribeRefill(p *plan.Plan, members []plan.Member) *Refill {
	if p == nil || p.Replication.Sweep == "" {
		return nil
	}
	refill := &Refill{Proxy: p.Replication.Monitor}
	if r := monitorsReport(p, members).Refill; r.Sweep == p.Replication.Sweep {
		refill.Progress, refill.Scanned, refill.Copied, refill.Trouble = r.Share(), r.Scanned, r.Copied, r.Trouble
	}
	return refill
}

// DescribeReplicaWait says what a document would have to wait for in replicated pools.
// It is empty if there is nothing, or if the document would be rejected.
func DescribeReplicaWait(survey fleet.Survey, document plan.Document) string {
	p := survey.Plan
	// Tables are dear to build.
	if p == nil || len(p.Replication.Absences) == 0 {
		return ""
	}
	if change := previewChange(survey, document); change != nil {
		return replica.WhyWait(&p.Replication, change)
	}
	return ""
}

// previewChange returns nil if the document would be rejected, or no table is in force.
func previewChange(survey fleet.Survey, document plan.Document) *diff.Change {
	p := survey.Plan
	in := &leader.Input{Plan: p, InForce: leader.Parse(p.Routing), Members: survey.Members}
	in.Newest = leader.Parse(document, in.InForce)
	in.InForce.Table, in.Newest.Table = in.InForce.Table.Identify(p.Identities), in.Newest.Table.Identify(p.Identities)
	change, err := leader.Preview(in)
	if err != nil {
		return nil
	}
	return change
}

// stateOf returns a server's in the plan, and since when it has not been up.
func stateOf(p *plan.Plan, at routing.Place) (state string, since time.Time) {
	if outage := p.Outage(at.Pool.Name, at.Pool.Servers[at.Server].Name); outage != nil {
		return string(outage.State), outage.Since
	}
	if absence := p.Replication.Absence(at.ID()); absence != nil {
		return string(absence.State), absence.Since
	}
	return "up", time.Time{}
}
