package redismove

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

const (
	// maxListed bounds the memory of each list of a source's keys.
	maxListed     = 128 << 20
	entryOverhead = 96
)

// A keyList maps key names to what is known of them, in bounded memory.
type keyList[V any] struct {
	keys map[string]V
	size int
}

func (l *keyList[V]) put(key []byte, value V) {
	if l.keys == nil {
		l.keys = map[string]V{}
	}
	if _, listed := l.keys[string(key)]; !listed {
		l.size += len(key) + entryOverhead
	}
	l.keys[string(key)] = value
}

func (l *keyList[V]) remove(key []byte) {
	if _, listed := l.keys[string(key)]; listed {
		l.size -= len(key) + entryOverhead
		delete(l.keys, string(key))
	}
}

func (l *keyList[V]) names() (names [][]byte) {
	for _, key := range slices.Sorted(maps.Keys(l.keys)) {
		names = append(names, []byte(key))
	}
	return names
}

// A source is a server that keys leave, and what has yet to be copied from it.
type source struct {
	server
	process
	node *diff.Node
	// leaves returns nil for a key that stays.
	leaves func(key []byte) *destination

	siblings []*source // with itself (databases.go)
	// copiedAny is set once a destination may have been given a key of its.
	copiedAny bool

	tracking *pool.Conn // the server reports its changes on it
	dirty    keyList[struct{}]
	large    keyList[*largeKey]
	// streams has the fingerprints of those that were copied whole.
	streams keyList[string]
	// echoing has the digests of the copies whose writing will be reported (echo.go).
	echoing keyList[digest]
	// streamCalls and swaps are lines of the server's command statistics.
	streamCalls, swaps string
}

func (src *source) markDirty(key []byte) {
	if large := src.large.keys[string(key)]; large != nil {
		large.stale = true
	} else {
		src.dirty.put(key, struct{}{})
	}
}

func (src *source) checkLists() error {
	switch {
	case src.dirty.size > maxListed:
		return errors.New("its keys change faster than they can be copied")
	case src.streams.size+src.large.size > maxListed:
		return fmt.Errorf("%w: the names of its moving streams take over %d MiB; move fewer at a time", move.ErrImpossible, maxListed>>20)
	}
	return nil
}
