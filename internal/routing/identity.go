package routing

import (
	"fmt"
	"maps"
	"slices"
)

// A Location is where a store is reached: a protocol, an address and a database.
// Several may lead to one store.
type Location string

// A ServerID stands for one physical store, whatever its pool, name or address.
// A store that the fleet knows by one location only has that as its ID.
type ServerID string

// Identities has the locations whose ID is not their own text.
type Identities map[Location]ServerID

// Of returns the store that a location leads to.
func (ids Identities) Of(at Location) ServerID {
	if id, listed := ids[at]; listed {
		return id
	}
	return ServerID(at)
}

// Equal reports whether every location leads to the same store in both.
func (ids Identities) Equal(other Identities) bool { return maps.Equal(ids, other) }

// Identify returns the table with these identities. A nil table stays nil.
func (t *Table) Identify(ids Identities) *Table {
	if t == nil || ids.Equal(t.Pools[0].identities) {
		return t
	}
	return t.edited(func(pool *Pool) { pool.identities = ids })
}

// Location returns where the server at an index is reached. It allocates.
func (p *Pool) Location(index int) Location { return p.location(index, p.Access.Database) }

func (p *Pool) location(index, database int) Location {
	return Location(fmt.Sprintf("%s://%s/%d", p.Protocol, p.Servers[index].Address, database))
}

// ServerID returns the identity of the server at an index. It allocates.
func (p *Pool) ServerID(index int) ServerID {
	if p.Number > 0 {
		return p.FirstID(index).further(p.Number)
	}
	return p.FirstID(index)
}

// FirstID is ServerID in the declared pool, so it is the same for all databases.
func (p *Pool) FirstID(index int) ServerID {
	return p.identities.Of(p.location(index, p.FirstDatabase()))
}

// ID returns the identity of the place's server. It allocates.
func (p Place) ID() ServerID { return p.Pool.ServerID(p.Server) }

// Location returns where the place's server is reached. It allocates.
func (p Place) Location() Location { return p.Pool.Location(p.Server) }

// PlacesOf returns every place that the table has for a store.
func (t *Table) PlacesOf(id ServerID) []Place {
	return slices.DeleteFunc(t.Places(), func(p Place) bool { return p.ID() != id })
}

// Places returns each server of each pool. t may be nil.
func (t *Table) Places() (places []Place) {
	if t == nil {
		return nil
	}
	for _, pool := range t.Pools {
		for index := range pool.Servers {
			places = append(places, Place{pool, index})
		}
	}
	return places
}

// Admits reports whether connecting to a place of another table would reveal
// nothing that this table does not send there anyway.
func (t *Table) Admits(place Place) bool {
	access := place.Pool.Access
	if access == (Access{Database: access.Database}) && !place.Pool.Managed() && len(place.Pool.Servers[place.Server].Replicas) == 0 {
		return true
	}
	return slices.ContainsFunc(t.Pools, func(p *Pool) bool {
		same := func(s Server) bool {
			return s.Address == place.Address() && slices.Equal(s.Replicas, place.Pool.Servers[place.Server].Replicas)
		}
		return p.Access == access && p.SentinelAccess == place.Pool.SentinelAccess && slices.ContainsFunc(p.Servers, same) &&
			slices.Equal(p.Cluster, place.Pool.Cluster) && slices.Equal(p.Sentinel, place.Pool.Sentinel)
	})
}
