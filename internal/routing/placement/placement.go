package routing

import (
	"bytes"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// Placement names a way to share keys among servers.
type Placement string

// The placements, as they are spelled in the document.
const (
	Ring       Placement = "ring"
	Slots      Placement = "slots"
	Rendezvous Placement = "rendezvous"
	Jump       Placement = "jump"
	Ketama     Placement = "ketama"
	Modula     Placement = "modula"
)

func (p Placement) fromTwemproxy() bool { return p == Ketama || p == Modula }

// A placer maps the hashed part of a key to an index in Pool.Servers.
type placer interface {
	place(key []byte) int
}

func newPlacer(spec poolSpec, servers []Server, at yamlfile.Position) (placer, error) {
	switch {
	case slices.ContainsFunc(spec.Servers, func(s serverSpec) bool { return s.Slots != nil }):
		return assignSlots(spec.Servers, at)
	case len(servers) == 1:
		return onlyServer{}, nil
	}
	switch spec.Placement {
	case Slots:
		return (*slotTable)(deal(servers, SlotCount)), nil
	case Rendezvous:
		return newRendezvous(servers), nil
	case Jump:
		return newJump(servers), nil
	case Ketama, Modula:
		return newTwemproxyPlacer(spec, at)
	}
	return newRing(servers), nil
}

type onlyServer struct{}

func (onlyServer) place([]byte) int { return 0 }

// hashed returns the part of a key that places it. It must stay small enough to inline.
func hashed(key []byte, tag string) []byte {
	if tag == "" {
		return key
	}
	return tagged(key, tag[0], tag[1])
}

// tagged returns what lies between the first opening byte and the next closing
// one, or the whole key if that is nothing. Redis Cluster and twemproxy agree.
func tagged(key []byte, opening, closing byte) []byte {
	if start := bytes.IndexByte(key, opening) + 1; start > 0 {
		if n := bytes.IndexByte(key[start:], closing); n > 0 {
			return key[start : start+n]
		}
	}
	return key
}

// byName returns the servers' indexes in an order that ignores the list's.
func byName(servers []Server) []int {
	order := make([]int, len(servers))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return strings.Compare(servers[a].Name, servers[b].Name) })
	return order
}

// mix is SplitMix64's finaliser: a bijection in which every bit affects all.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// buckets is a list in which each server appears as often as its weight, kept
// as running totals so that large weights cost no memory.
type buckets struct {
	ends    []uint64
	servers []int
	count   uint64
}

func (b *buckets) add(server, weight int) {
	b.count += uint64(weight)
	b.ends = append(b.ends, b.count)
	b.servers = append(b.servers, server)
}

func (b *buckets) owner(bucket uint64) int {
	if b.count == uint64(len(b.servers)) {
		return b.servers[bucket]
	}
	i, _ := slices.BinarySearch(b.ends, bucket+1)
	return b.servers[i]
}
