package stamp

import (
	"crypto/rand"
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	challengeTTL = 10 * time.Second
	// replicaLag is how long a replica gets to show what its primary was told.
	replicaLag = 200 * time.Millisecond
)

// An observation is what one location showed.
type observation struct {
	stamp    Stamp
	writable bool
	// first is the location by which the challenge first reached this store.
	first routing.Location
}

// Inspect finds out which store each location of two tables leads to. inForce,
// which is identified, may be nil.
func (f Fleet) Inspect(token string, inForce, next *routing.Table, servers Servers) *plan.Inspection {
	return identify(inForce, next, f.challenge(token, among(servers, poolsAt(inForce, next))))
}

// challenge has every location try to store its own name under one new key. Those
// that then read the same name lead to the same store. A stamp cannot show that,
// as a backup or a promoted replica has it too.
func (f Fleet) challenge(token string, servers Servers) map[routing.Location]observation {
	key := plan.ReservedKey("challenge", rand.Text())
	seen := askAll(servers, func(at routing.Location, store Store) (s observation, err error) {
		if s.stamp, _, err = f.read(store); err == nil {
			_, refusal := store.Swap(key, Item{}, []byte(at), challengeTTL)
			s.writable = refusal == nil
		}
		if s.stamp.Token != token {
			s.stamp = Stamp{}
		}
		return s, err
	})
	seen = askAll(among(servers, seen), func(at routing.Location, store Store) (observation, error) {
		s := seen[at]
		item, err := store.Get(key)
		if err == nil && item.Value == nil {
			time.Sleep(replicaLag)
			item, err = store.Get(key)
		}
		s.first = routing.Location(item.Value)
		return s, err
	})
	askAll(among(servers, seen), func(_ routing.Location, store Store) (struct{}, error) { return struct{}{}, store.Delete(key) })
	return seen
}

// identify names the stores. A location of the table in force keeps its identity,
// unless it proves to be another's second address.
func identify(inForce, next *routing.Table, seen map[routing.Location]observation) *plan.Inspection {
	n := naming{
		Inspection: &plan.Inspection{Identities: routing.Identities{}, Writable: map[routing.Location]bool{}},
		seen:       seen, named: map[routing.Location]routing.ServerID{}, staying: poolsAt(next),
		taken: map[routing.ServerID]bool{}, reached: map[routing.Location][]routing.Location{},
	}
	for _, place := range inForce.DeclaredPlaces() {
		if at := place.Location(); n.named[at] == "" && !place.Pool.Managed() {
			n.name(at, place.ID())
		}
	}
	for _, at := range slices.Sorted(maps.Keys(n.staying)) {
		if n.named[at] == "" {
			n.name(at, "")
		}
	}
	return n.Inspection
}

type naming struct {
	*plan.Inspection
	seen    map[routing.Location]observation
	staying map[routing.Location][]string
	named   map[routing.Location]routing.ServerID
	taken   map[routing.ServerID]bool
	reached map[routing.Location][]routing.Location // those named, by observation.first
}

// name takes the identity that the location has had, if any.
func (n *naming) name(at routing.Location, id routing.ServerID) {
	here := n.seen[at]
	twin := slices.IndexFunc(n.reached[here.first], func(other routing.Location) bool {
		// A replica is its primary only for an edit that passes from one to the other.
		return here.writable && n.seen[other].writable || id == "" && n.staying[other] == nil
	})
	if twin >= 0 {
		id = n.named[n.reached[here.first][twin]]
	} else if id == "" {
		id = n.newcomer(at)
	}
	n.named[at], n.taken[id], n.Writable[at] = id, true, here.writable
	if here.first != "" {
		n.reached[here.first] = append(n.reached[here.first], at)
	}
	if id != routing.ServerID(at) {
		n.Identities[at] = id
	}
}

func (n *naming) newcomer(at routing.Location) routing.ServerID {
	here, answered := n.seen[at]
	claimed := here.stamp.Server
	_, formerAnswers := n.seen[here.stamp.At]
	switch {
	case claimed != "" && !n.taken[claimed]: // it was in the table once
		return claimed
	case claimed != "" && n.named[here.stamp.At] == claimed && n.staying[here.stamp.At] == nil && !formerAnswers:
		return claimed // it has moved here, or has taken over from its primary
	}
	id := routing.ServerID(at)
	if claimed != "" || n.taken[id] {
		id += routing.ServerID("#" + rand.Text()[:8])
	}
	if claimed != "" {
		n.Clones = append(n.Clones, id)
	} else if answered {
		n.Unstamped = append(n.Unstamped, id)
	}
	return id
}
