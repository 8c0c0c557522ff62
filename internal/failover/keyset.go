package failover

import (
	"bytes"
	"compress/gzip"
	"encoding/gob"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// maxKeyBytes bounds the names in one keySet.
const maxKeyBytes = 64 << 20

// A keySet is a bounded set of keys that event loops add to. Each loop has a
// shard, so loops never wait for each other; a key may be in several.
type keySet struct {
	shards      []*shard // by loop; guarded by the Tracker's lock
	keys, bytes atomic.Int64
	overflowed  atomic.Bool // a key was turned away
}

type shard struct {
	set  *keySet
	mu   sync.Mutex // the Tracker takes it only to swap keys out
	keys map[string]struct{}
}

func (s *keySet) shard(loop int) *shard {
	for len(s.shards) <= loop {
		s.shards = append(s.shards, &shard{set: s})
	}
	return s.shards[loop]
}

// add reports whether key is the first that the set had no room for.
func (s *shard) add(key []byte, maxKeys int) (overflows bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, known := s.keys[string(key)]; known {
		return false
	}
	if s.set.keys.Load() >= int64(maxKeys) || s.set.bytes.Load()+int64(len(key)) > maxKeyBytes {
		return !s.set.overflowed.Swap(true)
	}
	if s.keys == nil {
		s.keys = map[string]struct{}{}
	}
	s.keys[string(key)] = struct{}{}
	s.set.keys.Add(1)
	s.set.bytes.Add(int64(len(key)))
	return false
}

// take empties the shards. The keys count against the bound until released.
func (s *keySet) take() []string {
	var all []string
	for _, shard := range s.shards {
		shard.mu.Lock()
		keys := shard.keys
		shard.keys = nil
		shard.mu.Unlock()
		all = slices.AppendSeq(all, maps.Keys(keys))
	}
	slices.Sort(all) // for a repeatable order, and smaller handoffs
	return all
}

// drain is take and release at once.
func (s *keySet) drain() []string {
	keys := s.take()
	s.release(keys)
	return keys
}

func (s *keySet) release(keys []string) {
	s.keys.Add(-int64(len(keys)))
	for _, key := range keys {
		s.bytes.Add(-int64(len(key)))
	}
}

// pack makes a handoff of keys.
func pack(keys []string) ([]byte, error) {
	var packed bytes.Buffer
	compressor := gzip.NewWriter(&packed)
	if err := gob.NewEncoder(compressor).Encode(keys); err != nil {
		return nil, err
	}
	err := compressor.Close()
	return packed.Bytes(), err
}

func unpack(handoff []byte) (keys []string, err error) {
	reader, err := gzip.NewReader(bytes.NewReader(handoff))
	if err == nil {
		err = gob.NewDecoder(reader).Decode(&keys)
	}
	return keys, err
}
