package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// surveyTimeout keeps /v1/status answering while etcd does not.
const surveyTimeout = 750 * time.Millisecond

// Status is the body of /v1/status.
type Status struct {
	RoutingRevision int64  `json:"routing_revision"`
	Settled         bool   `json:"settled"`
	RoutingError    string `json:"routing_error"`
	// RoutingWaits says why the stored document is not in force yet.
	RoutingWaits string `json:"routing_waits,omitempty"`

	ID       string          `json:"id"`
	Ready    bool            `json:"ready"`
	NotReady string          `json:"not_ready,omitempty"`
	Detached bool            `json:"detached"`
	Plan     plan.Generation `json:"plan"`
	Pools    []Pool          `json:"pools"`

	Outages []plan.Outage `json:"outages"`
	Reshard *Reshard      `json:"reshard,omitempty"`
	Refill  *Refill       `json:"refill,omitempty"`
	Upgrade *Upgrade      `json:"upgrade,omitempty"`

	Discovery []plan.DiscoveryReport `json:"discovery,omitempty"`

	Leader  string        `json:"leader"`
	Members []plan.Member `json:"members"`
	// Vanished are the proxies that have lost their lease, and may be serving.
	Vanished []plan.RosterEntry `json:"vanished,omitempty"`
	// Shared says what a proxy on a routing file will not do, as others use its servers.
	Shared string `json:"shared,omitempty"`
	// FleetError says why Leader and Members are unknown.
	FleetError string `json:"fleet_error,omitempty"`
}

// Reshard is a move of keys under way.
type Reshard struct {
	Phase        plan.Phase   `json:"phase"`
	Phases       []plan.Phase `json:"phases"` // all that this reshard needs, in order
	Since        time.Time    `json:"since"`
	FromRevision int64        `json:"from_revision"`
	ToRevision   int64        `json:"to_revision"`
	Abandoned    []string     `json:"abandoned,omitempty"`
	// Progress is that of the phase's sweep.
	Progress plan.ReshardReport `json:"progress"`
}

// DescribeWait is empty unless an edit waits for DNS, an upgrade, a server of a replicated pool or a change of namespaces or split counters.
func DescribeWait(survey fleet.Survey) string {
	if why := describeDiscoveryWait(survey); why != "" {
		return why
	}
	p := survey.Plan
	if p == nil || p.Reshard != nil || p.Handled(survey.Document) {
		return ""
	}
	if why := DescribeUpgradeWait(survey, survey.Document); why != "" {
		return why
	}
	if why := p.Counters.Awaits(survey.Members); why != "" {
		return why
	}
	if why := describeNamespaceWait(survey); why != "" {
		return why
	}
	return DescribeReplicaWait(survey, survey.Document)
}

// DescribeReshard returns nil if no keys are moving.
func DescribeReshard(p *plan.Plan, members []plan.Member) *Reshard {
	if p == nil || p.Reshard == nil {
		return nil
	}
	r := p.Reshard
	out := &Reshard{Phase: r.Phase, Phases: r.Phases, Since: r.Since, FromRevision: r.From, ToRevision: r.To, Abandoned: r.Abandoned}
	for i := range members {
		if report := members[i].Reshard; report.Sweep == r.Sweep.ID {
			out.Progress = report
		}
	}
	return out
}

// describeOutages leaves out the names of keys.
func describeOutages(p *plan.Plan) []plan.Outage {
	outages := []plan.Outage{}
	if p != nil {
		for _, outage := range p.Outages {
			outage.Handoffs = nil
			outages = append(outages, outage)
		}
	}
	return outages
}

// Pool is a pool of the table in force.
type Pool struct {
	Name      string        `json:"name"`
	Protocol  protocol.Name `json:"protocol"`
	Databases int           `json:"databases"`
	Servers   []Server      `json:"servers"`

	Replication *Replication `json:"replication,omitempty"`
}

// Server is one backend of a Pool.
type Server struct {
	Name     string            `json:"name"`
	Address  string            `json:"address"`
	Weight   int               `json:"weight"`
	Replicas []routing.Replica `json:"replicas,omitempty"`
	Zone     string            `json:"zone,omitempty"`
	// State is up, or that of the server's outage or absence, which began at Since.
	State string    `json:"state"`
	Since time.Time `json:"since,omitzero"`
}

func (o Options) serveStatus(w http.ResponseWriter, r *http.Request) {
	o.sendJSON(w, o.status(o.survey(r.Context())))
}

func (o Options) survey(ctx context.Context) (fleet.Survey, error) {
	ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
	defer cancel()
	return o.Fleet.Survey(ctx)
}

// status takes the outcome of a survey.
func (o Options) status(survey fleet.Survey, err error) Status {
	state := o.Fleet.State()

	status := localStatus(state)
	status.Pools = pools(o.View(), survey.Members)
	status.Leader, status.Members = survey.Leader, append([]plan.Member{}, survey.Members...)
	for i := range status.Members {
		status.Members[i].Reports = nil // /v1/hotkeys has their sum
		status.Members[i].Failover.Outages, status.Members[i].Secrets = nil, nil
	}
	status.Vanished, status.Shared = survey.Vanished, state.Shared
	status.Outages, status.Reshard = describeOutages(state.Plan), DescribeReshard(state.Plan, survey.Members)
	status.Refill, status.RoutingWaits = DescribeRefill(state.Plan, survey.Members), DescribeWait(survey)
	status.Discovery, status.Upgrade = DescribeDiscovery(survey), DescribeUpgrade(survey)
	status.Settled = survey.Settled() && survey.Plan.Generation == status.Plan
	if err != nil {
		status.FleetError = err.Error()
	}
	if err := o.Ready(); err != nil {
		status.NotReady = err.Error()
	} else {
		status.Ready = true
	}
	if o.HideKeys {
		status.hideQuotes()
	}
	return status
}

func (o Options) sendJSON(w http.ResponseWriter, body any) {
	w.Header().Set("Content-Type", "application/json")
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(body); err != nil {
		o.Log.Debug("answer not delivered", zap.Error(err))
	}
}

func localStatus(state fleet.State) Status {
	status := Status{ID: state.ID, Detached: state.Detached, RoutingError: state.Fault}
	if state.View != nil {
		status.RoutingRevision = state.View.Plan.Routing.Revision
	}
	if p := state.Plan; p != nil {
		status.Plan = p.Generation
		if p.Rejection != nil {
			status.RoutingError = cmp.Or(state.Fault, p.Rejection.Cause)
		}
	}
	return status
}

func pools(view *plan.View, members []plan.Member) []Pool {
	pools := []Pool{}
	if view == nil {
		return pools
	}
	for _, p := range view.Table.DeclaredPools() {
		pool := Pool{Name: p.Name, Protocol: p.Protocol, Databases: p.Databases, Replication: DescribeReplication(view.Plan, members, p)}
		for i, s := range p.Servers {
			server := Server{Name: s.Name, Address: s.Address, Weight: s.Weight, Replicas: s.Replicas, Zone: s.Zone}
			server.State, server.Since = stateOf(view.Plan, routing.Place{Pool: p, Server: i})
			pool.Servers = append(pool.Servers, server)
		}
		pools = append(pools, pool)
	}
	return pools
}
