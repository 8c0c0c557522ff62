package plan

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A Member is one proxy's record, kept under its lease.
type Member struct {
	// ID is unique to one run of one process.
	ID    string `json:"id"`
	Host  string `json:"host"`
	Admin string `json:"admin"`
	// AdminSocket names the socket, which only one line of restarts can hold. A proxy that
	// bound it anew and finds it in another record knows that owner is dead.
	AdminSocket string `json:"seat,omitempty"`
	// Level is the Level of the proxy's release.
	Level int `json:"level,omitempty"`

	// Needs lists the pools that the proxy's listeners lead to.
	Needs []Need `json:"needs"`
	// Secrets is what the proxy lets a routing document name, or nil for anything.
	Secrets *credentials.Allowlist `json:"secrets,omitempty"`
	// Drained is the newest plan that the proxy routes by with nothing admitted
	// under an older one still in flight.
	Drained Generation `json:"drained"`
	// Fault says why the proxy cannot follow the plan. While it is set the proxy
	// is detached, and barriers do not wait for it.
	Fault string `json:"fault,omitempty"`

	FeatureReports
}

// IsLibrary reports whether the member is inside an application, and so has no admin port.
func (m *Member) IsLibrary() bool { return m.Admin == "" && m.Host != "" }

// Sweepers returns the IDs of the members that can take on a sweep. Proxies come
// first, to spare the applications.
func Sweepers(members []Member) []string {
	var proxies, libraries []string
	for i := range members {
		switch m := &members[i]; {
		case m.Fault != "":
		case m.IsLibrary():
			libraries = append(libraries, m.ID)
		default:
			proxies = append(proxies, m.ID)
		}
	}
	return append(proxies, libraries...)
}

// FeatureReports is the part of a Member that the features' agents fill in.
type FeatureReports struct {
	// Reports has the pools where the proxy's load may bear on hot keys.
	Reports     []Report       `json:"reports,omitempty"`
	Failover    FailoverReport `json:"failover,omitzero"`
	Reshard     ReshardReport  `json:"reshard,omitzero"`
	FillFailure FillFailure    `json:"doubt,omitzero"`
	Copies      CopyReport     `json:"copies,omitzero"`
	Replicas    ReplicaReport  `json:"replicas,omitzero"`
	Renaming    RenamingReport `json:"renaming,omitzero"`
	Folding     FoldReport     `json:"folding,omitzero"`

	// ClusterNodes are the proxy's listeners with cluster_mode, while they are ready.
	ClusterNodes []ClusterNode `json:"cluster_nodes,omitempty"`
	// Discovery is set on the leader.
	Discovery []DiscoveryReport `json:"discovery,omitempty"`
}

// A Need is a pool that a listener cannot work without.
type Need struct {
	Pool     string        `json:"pool"`
	Protocol protocol.Name `json:"protocol"`
}

// CheckNeeds returns an error unless table has every pool in needs, each with
// the right protocol.
func CheckNeeds(needs []Need, table *routing.Table) error {
	for _, need := range needs {
		switch pool := table.Pool(need.Pool); {
		case pool == nil, pool.Number > 0:
			return fmt.Errorf("a %s listener needs pool %q, which the document does not define", need.Protocol, need.Pool)
		case pool.Protocol != need.Protocol:
			return fmt.Errorf("a %s listener needs pool %q, which the document makes a %s pool", need.Protocol, need.Pool, pool.Protocol)
		}
	}
	return nil
}

// OnlyExtends reports whether p handles every request as an earlier plan does.
func (p *Plan) OnlyExtends(earlier Generation) bool {
	return earlier == p.Extends && earlier != Generation{}
}

// DrainedBy reports whether every member that follows plans has drained p.
func (p *Plan) DrainedBy(members []Member) bool {
	for i := range members {
		if m := &members[i]; p.Awaits(m) && m.Drained != p.Generation && !p.OnlyExtends(m.Drained) {
			return false
		}
	}
	return true
}
