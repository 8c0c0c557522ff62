// Package routing turns the routing document into an immutable Table that says
// which server holds a key. It does no I/O. Package placement has the algorithms,
// and package diff compares two tables.
package routing

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// Table is a validated routing document. Nothing in it may be changed, so any
// number of goroutines may share it.
type Table struct {
	Pools []*Pool // sorted by name; each database is one
}

// Pool returns the pool with the given name, or nil.
func (t *Table) Pool(name string) *Pool {
	i, found := slices.BinarySearchFunc(t.Pools, name, func(p *Pool, name string) int {
		return strings.Compare(p.Name, name)
	})
	if !found {
		return nil
	}
	return t.Pools[i]
}

// Pool is a set of servers that share out keys.
type Pool struct {
	placement.Map // its Place returns an index in Servers

	Name        string
	Index       int // in Table.Pools
	Protocol    protocol.Name
	Timeout     time.Duration // for each request
	Servers     []Server      // in the document's order
	Access      Access
	HotKeys     HotKeys
	MinRateSet  bool       // by the document, so that it holds whatever the load
	NearCache   *NearCache // nil if off
	Stampede    Stampede
	Namespaces  Namespaces
	Counters    *Counters // nil if none is split
	Failover    *Failover // nil if keys are never diverted
	OnReadError OnReadError
	Reshard     Reshard
	Replication *placement.Preference // nil if each key has one server

	Discovery      *Discovery // nil if the document lists the servers
	Cluster        []string   // seed addresses, for a Redis Cluster
	Sentinel       []string   // addresses, for a pool of Sentinel masters
	SentinelAccess Access
	ReplicaReads   *ReplicaReads // nil if only primaries are read
	Mirror         *Mirror       // nil if there is none

	// RoutingPrefixes are taken off keys. If there are some, any other is refused.
	RoutingPrefixes map[string]bool

	// Databases is how many the declared pool has, and Number which of them this is.
	Databases, Number int

	declared     string // empty for number 0
	additions    []string
	identities   Identities
	prefixes     *prefixes // nil if there are none
	slotless     []string
	shardDigest  uint64
	undiscovered bool
}

// Server is one backend.
type Server struct {
	Name     string // its identity in placement, so the address can change
	Address  string // host:port or unix:/path
	Weight   int
	Zone     string
	Replicas []Replica
}

// A Place is a server of one table. The zero Place stands for none.
type Place struct {
	Pool   *Pool
	Server int // index in Pool.Servers
}

// Address returns where the server listens.
func (p Place) Address() string { return p.Pool.Servers[p.Server].Address }

func (p Place) String() string {
	server, database := p.Pool.Servers[p.Server], ""
	if p.Pool.Number > 0 {
		database = fmt.Sprintf("database %d on ", p.Pool.Number)
	}
	if server.Name == server.Address {
		return fmt.Sprintf("%sserver %s of pool %q", database, server.Address, p.Pool.Declared())
	}
	return fmt.Sprintf("%sserver %q (%s) of pool %q", database, server.Name, server.Address, p.Pool.Declared())
}

// Route returns the pool that holds key: the one its longest matching prefix
// names, whose own prefixes apply in turn, or else p.
func (p *Pool) Route(key []byte) *Pool {
	if p.prefixes == nil {
		return p
	}
	return p.followPrefixes(key)
}

// ServerNamed returns an index in Servers, or -1. p may be nil.
func (p *Pool) ServerNamed(name string) int {
	if p == nil {
		return -1
	}
	return slices.IndexFunc(p.Servers, func(s Server) bool { return s.Name == name })
}

// edited returns a copy of the table, in which edit has had a shallow copy of each pool.
func (t *Table) edited(edit func(*Pool)) *Table {
	table := &Table{}
	for _, pool := range t.Pools {
		clone := *pool
		edit(&clone)
		table.Pools = append(table.Pools, &clone)
	}
	for _, pool := range table.Pools {
		pool.prefixes = pool.prefixes.mapped(func(to *Pool) *Pool { return table.Pools[to.Index] })
		if pool.Failover != nil {
			failover := *pool.Failover
			failover.Pool, pool.Failover = table.Pools[failover.Pool.Index], &failover
		}
	}
	return table
}

// Names returns the declared pools' names, sorted.
func (t *Table) Names() (names []string) {
	for _, pool := range t.DeclaredPools() {
		names = append(names, pool.Name)
	}
	return names
}
