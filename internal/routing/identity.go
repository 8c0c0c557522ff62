package routing

import (
	"fmt"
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

// Location returns where the server at an index is reached. It allocates.
func (p *Pool) Location(index int) Location {
	return Location(fmt.Sprintf("%s://%s/%d", p.Protocol, p.Servers[index].Address, p.Access.Database))
}

// ServerID returns the identity of the server at an index. It allocates.
func (p *Pool) ServerID(index int) ServerID { return p.identities.Of(p.Location(index)) }

// ID returns the identity of the place's server. It allocates.
func (p Place) ID() ServerID { return p.Pool.ServerID(p.Server) }

// PlacesOf returns every place that the table has for a store.
func (t *Table) PlacesOf(id ServerID) []Place {
	return slices.DeleteFunc(t.Places(), func(p Place) bool { return p.ID() != id })
}

// Places returns each server of each pool.
func (t *Table) Places() (places []Place) {
	for _, pool := range t.Pools {
		for index := range pool.Servers {
			places = append(places, Place{pool, index})
		}
	}
	return places
}
