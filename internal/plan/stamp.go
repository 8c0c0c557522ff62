package plan

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A Claim is what lets a proxy serve without etcd: it may while more than half
// of the witnesses show an epoch no later than this one.
type Claim struct {
	Epoch     int64              `json:"epoch,omitempty"`
	Witnesses []routing.Location `json:"witnesses,omitempty"`
}

// Equal reports whether two claims are the same.
func (c Claim) Equal(other Claim) bool {
	return c.Epoch == other.Epoch && slices.Equal(c.Witnesses, other.Witnesses)
}

// A RosterEntry outlives its proxy's lease. It goes when the proxy says that it
// has stopped, or when the servers no longer confirm its claim.
type RosterEntry struct {
	ID          string `json:"id"`
	AdminSocket string `json:"seat,omitempty"`
	Claim
}

// Unlisted is the ID of an entry that stands for every proxy that etcd has forgotten.
const Unlisted = "unlisted"

// A Summary is the part of a plan without which the servers' data cannot be
// trusted. The servers keep it, for a fleet that has lost its plan.
type Summary struct {
	Fleet string `json:"fleet"`
	Token string `json:"token,omitempty"`
	Claim
	Routing    Document           `json:"routing"`
	Identities routing.Identities `json:"identities,omitempty"`
	Homes      []string           `json:"homes,omitempty"`
	// Leftovers includes the servers that a reshard has yet to tidy.
	Leftovers   []routing.ServerID `json:"leftovers,omitempty"`
	Outages     []Outage           `json:"outages,omitempty"`
	Replication Replication        `json:"replication,omitzero"`
	Moving      bool               `json:"moving,omitempty"`
	// Foreign marks one that was found under another pool's name.
	Foreign bool `json:"-"`
}

// Supersedes reports whether s is the better one to go on from. other may be nil.
func (s *Summary) Supersedes(other *Summary) bool {
	return other == nil || other.Foreign && !s.Foreign || other.Foreign == s.Foreign && s.Epoch > other.Epoch
}

// Busy reports whether a proxy that is not part of the fleet would serve wrongly by Routing.
func (s *Summary) Busy() bool { return s.Moving || len(s.Outages)+len(s.Replication.Absences) > 0 }

// Summary returns that of the view's plan.
func (v *View) Summary() *Summary {
	p := v.Plan
	s := &Summary{Fleet: p.Fleet, Token: p.Token, Claim: p.Claim, Routing: p.Routing, Identities: p.Identities, Homes: p.Homes, Leftovers: p.Leftovers, Outages: p.Outages}
	s.Replication = Replication{Absences: p.Replication.Absences, Processes: p.Replication.Processes, Unsynced: p.Replication.Unsynced}
	if s.Moving = v.Change != nil; s.Moving && p.Reshard.Phase != PhaseChecking {
		switched := p.Reshard.Switched()
		s.Leftovers = WithLeftovers(s.Leftovers, v.Change.Stores(func(n *diff.Node) bool {
			return switched && n.Source || !switched && n.Destination
		})...)
	}
	return s
}

// An Inspection is what the servers of the table in force and the next showed of themselves.
type Inspection struct {
	Identities routing.Identities
	// Writable has every location that was asked.
	Writable map[routing.Location]bool
	// Clones are new servers that hold an outdated copy of one in the table.
	// Unstamped are new servers with no stamp, so whatever they hold is not the fleet's.
	Clones, Unstamped []routing.ServerID
}

// maxLeftovers bounds Plan.Leftovers. The keys of a server that has dropped off
// the list count as someone else's.
const maxLeftovers = 256

// WithLeftovers returns a list that ends with the servers, and leaves the old one as it is.
func WithLeftovers(list []routing.ServerID, servers ...routing.ServerID) []routing.ServerID {
	list = slices.Clip(list)
	for _, id := range servers {
		if !slices.Contains(list, id) {
			list = append(list, id)
		}
	}
	return list[max(0, len(list)-maxLeftovers):]
}
