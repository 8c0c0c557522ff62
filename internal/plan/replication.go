package plan

import (
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Replication is the state of the replicated pools.
type Replication struct {
	// Absences has the servers that are not in service. Among those that may be
	// read, the first to become so comes first.
	Absences []Absence `json:"absences,omitempty"`
	// Processes tells which run of each server has its keys, where that is known. It
	// also has the servers that a reshard is about to put in a replicated pool.
	Processes map[routing.ServerID]Process `json:"processes,omitempty"`
	// Unsynced names the pools that were taken as they were, and whose keys have
	// yet to be copied from their primaries. Until then reads prefer those.
	Unsynced []string `json:"unsynced,omitempty"`

	// Monitor is the member that probes every server, and sweeps.
	Monitor string `json:"monitor,omitempty"`
	// Sweep, while it is set, asks the monitor for one. It is unique to it.
	Sweep string `json:"sweep,omitempty"`
}

// A Process tells one run of a server from the next. It is never zero.
type Process uint32

// An Absence is a server of a replicated pool that is out of service, or on its way back.
type Absence struct {
	Store routing.ServerID `json:"store"`
	State ReplicaState     `json:"state"`
	// Since is when the server left service, and Changed when it entered State.
	Since   time.Time `json:"since"`
	Changed time.Time `json:"changed"`
}

// A ReplicaState is a step of an absence. A barrier follows each.
type ReplicaState string

const (
	// InService is the state of a server with no absence.
	InService ReplicaState = ""
	// Leaving stops reads of the server, and holds the writes that it would get.
	Leaving ReplicaState = "leaving"
	// Out has writes go on without it.
	Out ReplicaState = "out"
	// Cleaning has it get writes again, and then be emptied.
	Cleaning ReplicaState = "cleaning"
	// Refilling has a sweep copy its keys back.
	Refilling ReplicaState = "refilling"
	// Refilled waits for a barrier, which shows at no cost that every proxy answers.
	Refilled ReplicaState = "refilled"
	// Joining holds its writes, since it is about to become the primary of some.
	Joining ReplicaState = "joining"
)

// Written reports whether the server must have a write before that is acknowledged.
func (s ReplicaState) Written() bool { return s != Leaving && s != Out }

// Fresh reports whether the server holds no old value, though it may lack keys.
func (s ReplicaState) Fresh() bool { return s.Written() && s != Cleaning }

// HoldsWrites reports whether proxies on the next plan may disagree about a key's servers.
func (s ReplicaState) HoldsWrites() bool { return s == Leaving || s == Joining }

// Absence returns a server's, or nil if it is in service.
func (r *Replication) Absence(id routing.ServerID) *Absence {
	if i := slices.IndexFunc(r.Absences, func(a Absence) bool { return a.Store == id }); i >= 0 {
		return &r.Absences[i]
	}
	return nil
}

// Unprobed reports whether a server counts as in service though its process is not
// known. Its restart would go unnoticed, so it must not yet be given any key.
func (r *Replication) Unprobed(id routing.ServerID) bool {
	return r.Processes[id] == 0 && r.Absence(id) == nil
}

// HoldsWrites reports whether some writes wait for the plan's barrier.
func (r *Replication) HoldsWrites() bool {
	return slices.ContainsFunc(r.Absences, func(a Absence) bool { return a.State.HoldsWrites() })
}

// Changing reports whether the fleet has work to do that waits for no server's return.
func (r *Replication) Changing() bool {
	return len(r.Unsynced) > 0 || slices.ContainsFunc(r.Absences, func(a Absence) bool { return a.State != Out })
}

// SameSummary reports whether a fleet that has lost other could go on from r.
func (r *Replication) SameSummary(other *Replication) bool {
	missing := func(a Absence) bool { return r.Absence(a.Store) == nil }
	return len(r.Absences) == len(other.Absences) && !slices.ContainsFunc(other.Absences, missing) &&
		maps.Equal(r.Processes, other.Processes) && slices.Equal(r.Unsynced, other.Unsynced)
}

// Strands reports whether an edit would put an absent server back in use with its old
// values, or newly leave some keys with none but absent ones.
func (r *Replication) Strands(from, to *routing.Table) bool {
	return len(r.Absences) > 0 && slices.ContainsFunc(to.Pools, func(pool *routing.Pool) bool {
		before := from.Pool(pool.Name)
		return !r.Service(pool).Whole() && (pool.Replication == nil || before == nil || r.Service(before).Whole())
	})
}

// Service is which of a pool's servers may be used for what.
type Service struct {
	Pool   *routing.Pool
	States []ReplicaState // as in the pool
	ranks  []int          // 0 in service, and otherwise by the order of the absences
}

// Service returns that of a pool of any table.
func (r *Replication) Service(pool *routing.Pool) Service {
	s := Service{pool, make([]ReplicaState, len(pool.Servers)), make([]int, len(pool.Servers))}
	if len(r.Absences) == 0 {
		return s
	}
	ranks := make(map[routing.ServerID]int, len(r.Absences))
	for i, absence := range r.Absences {
		ranks[absence.Store] = i + 1
	}
	for i := range pool.Servers {
		if s.ranks[i] = ranks[pool.ServerID(i)]; s.ranks[i] > 0 {
			s.States[i] = r.Absences[s.ranks[i]-1].State
		}
	}
	return s
}

// Absent reports whether the server at an index is anything but in service.
func (s Service) Absent(server int) bool { return s.States[server] != InService }

// Whole reports whether every key is sure to have a server in service.
func (s Service) Whole() bool {
	if s.Pool.Replication == nil {
		return !slices.ContainsFunc(s.States, func(state ReplicaState) bool { return state != InService })
	}
	return s.Pool.Replication.Survives(s.Absent)
}

// Primary returns the one of a key's holders that decides its writes, or -1. That is
// the first in service, or failing that the one that has been refilling longest.
func (s Service) Primary(holders []int) int {
	primary := -1
	for _, i := range holders {
		if s.States[i].Fresh() && (primary < 0 || s.ranks[i] < s.ranks[primary]) {
			primary = i
		}
	}
	return primary
}

// Shortfall estimates the shares of the keys that have a server out of service, and
// that have no other.
func (s Service) Shortfall() (short, lost float64) {
	const samples = 4096
	if !slices.ContainsFunc(s.ranks, func(rank int) bool { return rank > 0 }) {
		return 0, 0
	}
	var holders []int
	for i := range samples {
		holders = s.Pool.Holders(holders, strconv.AppendInt(nil, int64(i)*0x9e3779b9, 32))
		if slices.ContainsFunc(holders, s.Absent) {
			short += 1.0 / samples
		}
		if !slices.ContainsFunc(holders, func(i int) bool { return !s.Absent(i) }) {
			lost += 1.0 / samples
		}
	}
	return short, lost
}

// ReplicaReport is what one proxy knows of the servers of replicated pools.
type ReplicaReport struct {
	// Down has those that fail its probes, and Reached the absent ones that pass them.
	Down    []routing.ServerID `json:"down,omitempty"`
	Reached []routing.ServerID `json:"reached,omitempty"`
	// Ended has the plan's Processes that are over, as the server has restarted.
	Ended map[routing.ServerID]Process `json:"ended,omitempty"`
	// Running has those that the plan lacks. Only the monitor gives it, and the
	// proxy that checks a reshard's servers.
	Running map[routing.ServerID]Process `json:"running,omitempty"`
	// FillFailed says that within PlaceholderLife the proxy may have left a placeholder.
	FillFailed bool `json:"fill_failed,omitempty"`

	Refill RefillReport `json:"refill,omitzero"`
}

// RefillReport is how far the monitor has come with a sweep.
type RefillReport struct {
	Sweep string `json:"sweep"`
	Done  bool   `json:"done,omitempty"`
	// Cleaned has the servers that it has emptied.
	Cleaned map[routing.ServerID]Process `json:"cleaned,omitempty"`

	Scanned  int64 `json:"keys_scanned"`
	Copied   int64 `json:"keys_copied"`
	Expected int64 `json:"keys_expected"` // about how many it will scan
	// Trouble is a failure that the sweep is trying to get past.
	Trouble string `json:"trouble,omitempty"`
}

// Share estimates how much of the sweep is done, from 0 to 1.
func (r RefillReport) Share() float64 {
	if r.Done {
		return 1
	}
	return min(float64(r.Scanned)/float64(max(r.Expected, 1)), 0.99)
}
