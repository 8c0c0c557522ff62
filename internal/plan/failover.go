package plan

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A ServerName identifies a server whatever its address.
type ServerName struct {
	Pool   string `json:"pool"`
	Server string `json:"server"`
}

// An Outage is a store that the fleet has taken out of service. No proxy sends
// it a client's request, through any pool, until the outage has left the plan.
type Outage struct {
	// The store is probed and cleaned by this name, and this pool's stand-ins
	// serve every pool that diverts.
	Pool   string      `json:"pool"`
	Server string      `json:"server"`
	ID     string      `json:"id"`
	Since  time.Time   `json:"since"`
	State  OutageState `json:"state"`

	// Store is empty in an outage of the first release, until a leader fills it in.
	Store routing.ServerID `json:"store,omitempty"`
	// Aliases are the store's other names in the table in force.
	Aliases []ServerName `json:"aliases,omitempty"`

	// Diversion is nil while the server's keys are refused.
	Diversion *Diversion `json:"diversion,omitempty"`
	// Writers are the members that may have keys to delete from the server. Only
	// they divert writes. The list outlives their leases, so it shows who is lost.
	Writers []string `json:"writers,omitempty"`
	// Handoffs are the packed keys of writers that have stopped.
	Handoffs [][]byte `json:"bequests,omitempty"`

	// LostTrack says why not every key that was written meanwhile is known.
	LostTrack string `json:"lost_track,omitempty"`
	// Remedy is what the operator or on_lost_track chose to do about that.
	Remedy OrderKind `json:"remedy,omitempty"`
	// Trouble says why a server that passes its probes cannot be cleaned.
	Trouble string `json:"trouble,omitempty"`

	// Round is unique to one spell in OutageRecovering.
	Round string `json:"round,omitempty"`
	// Executor is the member that has yet to flush the server in this round, or
	// to delete the keys in Handoffs.
	Executor string `json:"executor,omitempty"`
}

// An OutageState is a step of an outage. A barrier follows each.
type OutageState string

const (
	// OutageDown refuses the server's keys.
	OutageDown OutageState = "down"
	// OutageDiverted serves them from stand-ins.
	OutageDiverted OutageState = "diverted"
	// OutageHeld does too, and waits for the operator even if the server is back.
	OutageHeld OutageState = "held"
	// OutageRecovering refuses them while the server is cleaned.
	OutageRecovering OutageState = "recovering"
)

// MaxHandoffBytes bounds the Handoffs of all of a plan's outages together.
const MaxHandoffBytes = 96 << 10

// A Diversion is one choice of stand-ins. Another choice has another generation,
// so no key meets a value that it left behind.
type Diversion struct {
	Generation string `json:"generation"`
	// Document is the digest of the routing document that the choice holds for.
	Document string `json:"document"`
	// Skip names the servers of the stand-in pool that are out themselves.
	Skip []string `json:"skip,omitempty"`
	// Pool is part of the diverted keys' names. If empty, it is the outage's.
	Pool string `json:"pool,omitempty"`
}

// Name returns the server's.
func (o Outage) Name() ServerName { return ServerName{o.Pool, o.Server} }

// Names returns all of the store's, its own first.
func (o Outage) Names() []ServerName { return append([]ServerName{o.Name()}, o.Aliases...) }

// Changing reports whether the fleet is between two steps of the outage.
func (o Outage) Changing() bool { return o.State == OutageDown || o.State == OutageRecovering }

// Outage returns a server's outage, or nil if it is in service. Two stores that
// were out may turn out to be one. The first outage then decides where requests
// go, and the store returns once both are over.
func (p *Plan) Outage(pool, server string) *Outage {
	name := ServerName{pool, server}
	for i := range p.Outages {
		if o := &p.Outages[i]; o.Name() == name || slices.Contains(o.Aliases, name) {
			return o
		}
	}
	return nil
}

// OutagesByName returns a copy of each outage for each name of its store.
func (p *Plan) OutagesByName() (named []Outage) {
	for _, o := range p.Outages {
		for _, name := range o.Names() {
			o.Pool, o.Server, o.Aliases = name.Pool, name.Server, nil
			named = append(named, o)
		}
	}
	return named
}

// NameOf returns the name of a place.
func NameOf(place routing.Place) ServerName {
	return ServerName{place.Pool.Name, place.Pool.Servers[place.Server].Name}
}

// In finds the name in a table.
func (n ServerName) In(table *routing.Table) (place routing.Place, found bool) {
	pool := table.Pool(n.Pool)
	if i := pool.ServerNamed(n.Server); i >= 0 {
		return routing.Place{Pool: pool, Server: i}, true
	}
	return place, false
}

// NodeIn finds the name in a change's old table. It returns nil if no home leads there.
func (n ServerName) NodeIn(change *diff.Change) *diff.Node {
	if place, found := n.In(change.Old); found {
		return change.Node(place)
	}
	return nil
}

// FailoverReport is what one proxy knows of failed servers.
type FailoverReport struct {
	// Down lists the servers whose breakers are open, in pools that fail over or
	// stand in.
	Down    []ServerName   `json:"down,omitempty"`
	Outages []OutageReport `json:"outages,omitempty"`
}

// An OutageReport is one proxy's part in an outage.
type OutageReport struct {
	ID string `json:"id"`
	// Reachable means that the server passes this proxy's probes, with no Trouble.
	Reachable bool `json:"reachable,omitempty"`
	// Trouble says why the proxy's last attempt to clean the server failed.
	Trouble string `json:"trouble,omitempty"`
	// Writing asks for a place among the Writers.
	Writing bool `json:"writing,omitempty"`
	// Overflowed means that the proxy wrote more keys than it could remember.
	Overflowed bool `json:"overflowed,omitempty"`
	// Cleaned is the last round in which the proxy did all that it had to.
	Cleaned string `json:"cleaned,omitempty"`
	// Handoff holds all the keys of a writer that is stopping.
	Handoff []byte `json:"bequest,omitempty"`
}

// Outage returns the report on an outage, which is zero if there is none.
func (r FailoverReport) Outage(id string) OutageReport {
	if i := slices.IndexFunc(r.Outages, func(o OutageReport) bool { return o.ID == id }); i >= 0 {
		return r.Outages[i]
	}
	return OutageReport{}
}
