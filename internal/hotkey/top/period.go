package top

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// A period that has so many prefixes, keys or clients goes down to half as many.
	maxPrefixes = 2048
	maxCounted  = 1024

	maxClientName = 128
)

// A period has the counts of a few seconds.
type period struct {
	start    time.Time
	prefixes map[Place]map[string]*Prefix
	rows     int // in prefixes
	keys     counts[keyName]
	clients  counts[clientName]
}

type keyName struct {
	Place
	key string
	cut bool
}

type clientName struct {
	pool string
	host netip.Addr // zero on a Unix socket
	name string
}

func newPeriod(start time.Time) *period {
	return &period{start: start, prefixes: map[Place]map[string]*Prefix{}, keys: counts[keyName]{}, clients: counts[clientName]{}}
}

func placeOf(pool *routing.Pool) Place { return Place{pool.Declared(), pool.Number} }

func (p *period) add(seen *stage.Sighting, pattern []byte, load Load) {
	place := placeOf(seen.Pool)
	row := p.prefixes[place][string(pattern)]
	if row == nil {
		row = &Prefix{Place: place, Prefix: string(pattern)}
		p.insert(row)
	}
	row.add(load)
	if row.Variety |= 1 << (xxhash.Sum64(seen.Key()) % 32); p.rows >= maxPrefixes {
		p.compact()
	}

	p.keys.add(keyName{place, string(seen.Key()), seen.Cut}, load)
	client := clientName{pool: place.Pool, name: seen.ClientName}
	if len(client.name) > maxClientName {
		client.name = strings.Clone(client.name[:maxClientName])
	}
	if peer, ok := seen.Peer.(*net.TCPAddr); ok {
		client.host = peer.AddrPort().Addr().Unmap()
	}
	p.clients.add(client, load)
}

func (p *period) insert(row *Prefix) {
	if p.prefixes[row.Place] == nil {
		p.prefixes[row.Place] = map[string]*Prefix{}
	}
	p.prefixes[row.Place][row.Prefix] = row
	p.rows++
}

func (p *period) appendPrefixes(rows []Prefix) []Prefix {
	rows = slices.Grow(rows, p.rows)
	for _, byPattern := range p.prefixes {
		for _, row := range byPattern {
			rows = append(rows, *row)
		}
	}
	return rows
}

// compact makes room. It spares names that have yet to prove themselves, as a report does not.
func (p *period) compact() {
	rows := heaviestPrefixes(fold(p.appendPrefixes(nil), promisingKeys), maxPrefixes/2)
	for _, byPattern := range p.prefixes {
		clear(byPattern)
	}
	p.rows = 0
	for i := range rows {
		p.insert(&rows[i])
	}
	p.rows = min(p.rows, maxPrefixes/2) // each pool's row for the rest comes on top
}

func (p *period) appendTo(r *Report) {
	r.Prefixes = p.appendPrefixes(r.Prefixes)
	for name, load := range p.keys {
		r.Keys = append(r.Keys, Key{Name: name.shown(), Load: *load})
	}
	for name, load := range p.clients {
		client := Client{Pool: name.pool, Address: UnixClient, Name: name.name, Load: *load}
		if name.host.IsValid() {
			client.Address = name.host.String()
		}
		r.Clients = append(r.Clients, client)
	}
}

// counts keeps the heaviest names. A new one inherits nothing, so a stream of
// one-off names never adds up to a heavy one.
type counts[Name comparable] map[Name]*Load

func (c counts[Name]) add(name Name, load Load) {
	if known := c[name]; known != nil {
		known.add(load)
		return
	}
	if len(c) >= maxCounted {
		c.halve()
	}
	c[name] = new(Load)
	*c[name] = load
}

func (c counts[Name]) halve() {
	weights := make([]float64, 0, len(c))
	for _, load := range c {
		weights = append(weights, load.Requests)
	}
	slices.Sort(weights)
	median := weights[len(weights)/2]
	ties := len(weights)/2 - slices.Index(weights, median)
	for name, load := range c {
		if load.Requests == median {
			ties--
		}
		if load.Requests < median || load.Requests == median && ties >= 0 {
			delete(c, name)
		}
	}
}
