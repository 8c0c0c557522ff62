package nearcache

import (
	"bytes"
	"hash/maphash"
	"time"

	"github.com/maypok86/otter/v2"
)

const (
	maxReplySize = 1 << 20
	// entryOverhead stands for an entry's own fields and the cache's records of it.
	entryOverhead = 256
)

// An entry is the reply to one request.
type entry struct {
	request, reply []byte
	resp3          bool
	key            *sharedKey
	version        uint64
	expires        time.Duration
}

func (e *entry) fresh(now time.Duration) bool {
	return now < e.expires && e.key.version.Load() == e.version
}

func weigh(request, reply []byte) int { return len(request) + len(reply) + entryOverhead }

// replyCache holds one loop's entries for one pool, by the hash of their requests.
//
// Reads of an otter cache take turns at its upkeep, under a lock and by default
// in a new goroutine. With one cache a loop, upkeep run in place and expiry left
// to the entries, nothing else ever takes that lock.
type replyCache struct {
	entries  *otter.Cache[uint64, *entry]
	seed     maphash.Seed
	capacity int
}

func newReplyCache(capacity int) *replyCache {
	return &replyCache{seed: maphash.MakeSeed(), capacity: capacity, entries: otter.Must(&otter.Options[uint64, *entry]{
		MaximumWeight: uint64(max(capacity, 1)),
		Weigher:       func(_ uint64, e *entry) uint32 { return uint32(weigh(e.request, e.reply)) },
		Executor:      func(upkeep func()) { upkeep() },
	})}
}

// hash differs for one request in the two versions of RESP.
func (c *replyCache) hash(request []byte, resp3 bool) uint64 {
	hash := maphash.Bytes(c.seed, request)
	if resp3 {
		return ^hash
	}
	return hash
}

// get returns the fresh reply to a request, or nil.
func (c *replyCache) get(request []byte, resp3 bool, now time.Duration) []byte {
	e, found := c.entries.GetIfPresent(c.hash(request, resp3))
	if found && e.fresh(now) && bytes.Equal(e.request, request) {
		return e.reply
	}
	return nil
}

// put keeps e with a copy of reply, if there is room.
func (c *replyCache) put(e *entry, reply []byte) {
	if len(reply) <= maxReplySize && weigh(e.request, reply) <= c.capacity {
		e.reply = bytes.Clone(reply)
		c.entries.Set(c.hash(e.request, e.resp3), e)
	}
}

func (c *replyCache) dropStale(now time.Duration) {
	for hash, e := range c.entries.All() {
		if !e.fresh(now) {
			c.entries.Invalidate(hash)
		}
	}
}
