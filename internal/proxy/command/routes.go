package command

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// DetachedMessage is why a proxy whose plan may no longer stand refuses a request.
const DetachedMessage = "this proxy has lost contact with its fleet, which may have moved on"

// DroppedDatabaseMessage is why a request is refused after an edit has taken its database away.
const DroppedDatabaseMessage = "DB index is out of range: the pool's databases setting has been lowered, so SELECT another"

// Routes is one plan as one listener sees it.
type Routes struct {
	*plan.View
	Home     *routing.Pool // the client's database of the listener's pool, or its last if the table has dropped that
	Env      stage.Env
	Detached bool // the proxy refuses requests
}

// First returns the routes of database 0.
func (r Routes) First() Routes {
	if r.Home.Number > 0 {
		r.Home = cmp.Or(r.Table.Pool(r.Home.Declared()), r.Home)
	}
	return r
}

// Server returns this loop's shared connection to a server.
func (r Routes) Server(at routing.Place) stage.Server { return r.Env.Server(at.Pool, at.Server) }

// Locate finds a key's owner.
func (r Routes) Locate(key []byte) routing.Place { return Locate(r.Home, key) }

// Locate finds the owner of a key that is sent to the pool home, of any table.
func Locate(home *routing.Pool, key []byte) routing.Place {
	pool := home.Route(key)
	return routing.Place{Pool: pool, Server: pool.Place(key)}
}

// Places lists every server that can hold one of the client's keys, always in the
// same order for one table.
func (r Routes) Places() []routing.Place { return Places(r.Home) }

// Places lists the servers that the pool home, of any table, leads to.
func Places(home *routing.Pool) (all []routing.Place) {
	for _, pool := range home.Reach() {
		for index := range pool.Servers {
			all = append(all, routing.Place{Pool: pool, Server: index})
		}
	}
	return all
}

// Stores is Places, less the stores that an earlier pool has too.
func (r Routes) Stores() []routing.Place { return Distinct(r.Places(), routing.Place.ID) }

// Distinct keeps the first server of each identity.
func Distinct[Identity comparable](servers []routing.Place, identify func(routing.Place) Identity) []routing.Place {
	seen := map[Identity]bool{}
	return slices.DeleteFunc(servers, func(at routing.Place) bool {
		id := identify(at)
		again := seen[id]
		seen[id] = true
		return again
	})
}

// A Keyspace is one database at one address, which several pools may share.
type Keyspace struct {
	Address  string
	Database int
}

// KeyspaceOf is Place.Location without the allocation.
func KeyspaceOf(at routing.Place) Keyspace { return Keyspace{at.Address(), at.Pool.Access.Database} }

// SameStore sees through names, pools and addresses. The two may be of different tables.
func SameStore(a, b routing.Place) bool { return KeyspaceOf(a) == KeyspaceOf(b) || a.ID() == b.ID() }

// InForce reports whether a pool is one of this table's.
func (r Routes) InForce(pool *routing.Pool) bool { return r.Table.Pool(pool.Name) == pool }

// OutOfService reports whether the fleet keeps requests from a server.
func (r Routes) OutOfService(at routing.Place) bool {
	return r.Plan.Outage(at.Pool.Name, at.Pool.Servers[at.Server].Name) != nil
}

// InService is Places, less those that are out of service.
func (r Routes) InService() []routing.Place { return slices.DeleteFunc(r.Places(), r.OutOfService) }

// Replicated reports whether some of the client's keys are in a replicated pool.
func (r Routes) Replicated() bool {
	return slices.ContainsFunc(r.Home.Reach(), func(pool *routing.Pool) bool { return pool.Replication != nil })
}

// StillAt reports whether all the keys are served from the server that they were at,
// and gives its place in this table.
func (r Routes) StillAt(was routing.Place, keys [][]byte) (at routing.Place, stays bool) {
	if !r.InForce(r.Home) {
		return at, false
	}
	at = was
	for _, key := range keys {
		if at = r.Locate(key); !SameStore(at, was) || r.OutOfService(at) || len(at.Pool.NamespaceOf(key)) != len(was.Pool.NamespaceOf(key)) {
			return at, false
		}
	}
	return at, true
}

// Digest changes when the client's keys may have changed servers, or a server its
// address. It is the same on every proxy that has the same table.
func (r Routes) Digest() uint64 {
	digest := xxhash.New()
	_, _ = digest.WriteString(r.Plan.Routing.Text)
	for _, reached := range r.Home.Reach() {
		_, _ = digest.Write(binary.BigEndian.AppendUint64(nil, reached.ShardDigest()))
	}
	return digest.Sum64()
}

// InHold reports whether a reshard, or a change of namespaces, is holding some of the client's keys.
func (r Routes) InHold() bool {
	if renaming := r.Plan.Renaming; renaming != nil && slices.ContainsFunc(r.Home.Reach(), func(p *routing.Pool) bool { return renaming.Holds(p.Name) }) {
		return true
	}
	reshard := r.Plan.Reshard
	return reshard != nil && reshard.Phase == plan.PhaseHold && slices.ContainsFunc(r.Home.Reach(), r.Change.MovesIn)
}

// OutagesChangedSince reports whether one of the client's servers has left service or come back.
func (r Routes) OutagesChangedSince(before *plan.View) bool {
	return slices.ContainsFunc(r.Home.Reach(), func(pool *routing.Pool) bool {
		return !slices.EqualFunc(outagesIn(before, pool), outagesIn(r.View, pool), func(a, b plan.Outage) bool { return a.ID == b.ID })
	})
}

func outagesIn(view *plan.View, pool *routing.Pool) (outages []plan.Outage) {
	for _, outage := range view.Plan.OutagesByName() {
		if outage.Pool == pool.Name {
			outages = append(outages, outage)
		}
	}
	return outages
}

// Obstacle says why the servers cannot be taken for the whole of the client's keys,
// or is empty.
func (r Routes) Obstacle() string {
	if r.Detached {
		return DetachedMessage
	}
	for _, reached := range r.Home.Reach() {
		if lacksSlots(reached) {
			return fmt.Sprintf("no seed of pool %q has told of its cluster yet", reached.Name)
		}
		if outages := outagesIn(r.View, reached); len(outages) > 0 {
			return fmt.Sprintf("server %q is out of service", outages[0].Server)
		}
		if i := slices.Index(r.Plan.Replication.Service(reached).States, plan.Leaving); i >= 0 {
			return fmt.Sprintf("server %q is leaving service; try again", reached.Servers[i].Name)
		}
	}
	return ""
}
