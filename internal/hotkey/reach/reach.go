// Package reach finds the hot keys that a write may change.
//
// A key belongs to the store that owns it, so it is within reach of every pool
// that has that store, whichever it is hot in. A script also reaches keys that it
// does not name.
package reach

import (
	"encoding/binary"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const filterBits = 14

// A Key is a hot key, with what a feature keeps of it.
type Key[T comparable] struct {
	Pool  *routing.Pool // in which it is hot
	Name  []byte
	State T
}

// An Index has the hot keys within reach of one pool.
type Index[T comparable] struct {
	pool *routing.Pool
	// filter turns most cold keys away before a map would hash them.
	filter   [1 << filterBits / 64]uint64
	byName   map[string][]T
	byTag    map[string][]T
	byServer map[int][]T
}

// Indexes returns one for each of the table's pools that reaches any of keys.
func Indexes[T comparable](table *routing.Table, keys []Key[T]) map[*routing.Pool]*Index[T] {
	if len(keys) == 0 {
		return nil
	}
	places := map[routing.ServerID][]routing.Place{}
	for _, place := range table.Places() {
		id := place.ID()
		places[id] = append(places[id], place)
	}
	indexes := map[*routing.Pool]*Index[T]{}
	for _, key := range keys {
		for _, place := range places[key.Pool.ServerID(key.Pool.Place(key.Name))] {
			if indexes[place.Pool] == nil {
				indexes[place.Pool] = &Index[T]{pool: place.Pool, byName: map[string][]T{}, byTag: map[string][]T{}, byServer: map[int][]T{}}
			}
			indexes[place.Pool].add(key, place.Server)
		}
	}
	return indexes
}

func (x *Index[T]) add(key Key[T], server int) {
	name, tag, bit := string(key.Name), string(x.pool.ScriptTag(key.Name)), filterBit(key.Name)
	x.filter[bit/64] |= 1 << (bit % 64)
	x.byServer[server] = append(x.byServer[server], key.State)
	if !slices.Contains(x.byName[name], key.State) { // a pool may have one store twice
		x.byName[name] = append(x.byName[name], key.State)
		x.byTag[tag] = append(x.byTag[tag], key.State)
	}
}

// Named returns the keys of that name, one for each pool in which it is hot. It
// allocates nothing.
func (x *Index[T]) Named(name []byte) []T {
	if bit := filterBit(name); x.filter[bit/64]&(1<<(bit%64)) == 0 {
		return nil
	}
	return x.byName[string(name)]
}

// ScreenScript implements stage.ScriptScreener.
func (x *Index[T]) ScreenScript(script *protocol.Command, keys [][]byte) stage.Verdict {
	if isUnbounded(script, keys) || slices.ContainsFunc(keys, func(name []byte) bool { return len(x.tagged(name)) > 0 }) {
		return stage.Claim
	}
	return stage.Pass
}

// Written returns the keys that a write may change, each once. The caller must
// not change the slice.
func (x *Index[T]) Written(op *stage.Op) (keys []T) {
	find := x.Named
	if op.Command.Is(protocol.Script) {
		find = x.tagged
	}
	if isUnbounded(op.Command, op.Keys) {
		keys = x.byServer[op.Owner]
	}
	for _, name := range op.Keys {
		keys = union(keys, find(name))
	}
	return keys
}

func (x *Index[T]) tagged(name []byte) []T { return x.byTag[string(x.pool.ScriptTag(name))] }

func isUnbounded(command *protocol.Command, keys [][]byte) bool {
	return command.Is(protocol.Unbounded) || command.Is(protocol.Script) && len(keys) == 0
}

// union changes neither slice.
func union[T comparable](some, more []T) []T {
	if len(some) == 0 {
		return more
	}
	all := slices.Clip(some)
	for _, item := range more {
		if !slices.Contains(some, item) {
			all = append(all, item)
		}
	}
	return all
}

// filterBit mixes a key's length with its start, middle and end.
func filterBit(name []byte) uint64 {
	const odd = 0x9e3779b97f4a7c15
	mixed := uint64(len(name))
	if last := len(name) - 8; last >= 0 {
		order := binary.LittleEndian
		mixed += (order.Uint64(name)*odd+order.Uint64(name[last/2:]))*odd + order.Uint64(name[last:])
	} else {
		for _, b := range name {
			mixed = mixed<<8 | uint64(b)
		}
	}
	return (mixed ^ mixed>>32) * odd >> (64 - filterBits)
}
