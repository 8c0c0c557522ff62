package hotkey

import (
	"hash/maphash"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// A loop takes about samplesPerWindow samples of a pool in each
	// strideWindow, so it sees every key of up to 8,000 a second.
	samplesPerWindow = 400
	strideWindow     = 50 * time.Millisecond
	// maxStride keeps at least one key in so many sampled, which is what finds a
	// large value read a hundred times a second among a million other requests.
	maxStride = 32

	// A batch holds what a loop samples of two million keys a second between two
	// harvests. Past that, samples are dropped and rates read low.
	batchRecords  = 16 << 10
	batchKeyBytes = 512 << 10
)

type recordKind uint8

const (
	readRecord recordKind = iota
	writeRecord
	replyRecord
)

// A record is one sample, which stands for weight events like it.
type record struct {
	pool   *sampler
	hash   uint64
	size   uint32 // of the key, or of the reply
	weight uint16
	kind   recordKind
}

// A batch grows to what the traffic needs, and is used again.
type batch struct {
	records []record
	keys    []byte // of the read and write records, end to end
}

// A mailbox passes batches from one loop to the harvester. The loop never
// waits: it takes the open batch out while it adds to it, and the harvester
// can swap only a batch that is in.
type mailbox struct {
	open      atomic.Pointer[batch]
	spare     *batch // the harvester's
	harvester *sleeper
}

// A sleeper lets the harvester sleep while there is no traffic.
type sleeper struct {
	asleep atomic.Bool // spares the loops the channel's lock
	wake   wakeup.Signal
}

func newMailbox(harvester *sleeper) *mailbox {
	m := &mailbox{spare: &batch{}, harvester: harvester}
	m.open.Store(&batch{})
	return m
}

func (m *mailbox) put(r record, key []byte) {
	b := m.open.Swap(nil)
	if len(b.records) < batchRecords && len(key) <= batchKeyBytes-len(b.keys) {
		b.records, b.keys = append(b.records, r), append(b.keys, key...)
	}
	m.open.Store(b)
	if h := m.harvester; h.asleep.Load() && h.asleep.Swap(false) {
		h.wake.Send()
	}
}

// collect visits the records put since the last call, or leaves them for the
// next if the loop is adding one throughout a few tries.
func (m *mailbox) collect(visit func(r record, key []byte)) {
	const tries = 1000
	for range tries {
		b := m.open.Load()
		if b == nil || !m.open.CompareAndSwap(b, m.spare) {
			continue
		}
		keys := b.keys
		for _, r := range b.records {
			var key []byte
			if r.kind != replyRecord {
				key, keys = keys[:r.size], keys[r.size:]
			}
			visit(r, key)
		}
		b.records, b.keys, m.spare = b.records[:0], b.keys[:0], b
		return
	}
}

// A sampler is one loop's stage.Sampler for one pool.
type sampler struct {
	name    string
	mailbox *mailbox
	seed    maphash.Seed
	random  *rand.Rand

	stride int // the mean distance between samples
	drawn  int // the stride that the pending skip was drawn with

	windowStart   time.Duration
	samples, keys int // in this window
}

// notSampled is the ticket of a key that is too long to be hot.
const notSampled = 0

// Sample implements stage.Sampler.
func (s *sampler) Sample(now time.Duration, key []byte, write bool) (ticket uint64, skip int) {
	r := record{pool: s, weight: uint16(s.drawn)}
	if write {
		r.kind = writeRecord
	}
	if len(key) > routing.MaxHotKeySize {
		key = nil // it still counts towards the pool's total
	} else {
		r.hash, r.size = maphash.Bytes(s.seed, key)|1, uint32(len(key))
	}
	s.mailbox.put(r, key)

	s.adapt(now)
	s.drawn = s.stride
	// A fixed skip would see only one phase of traffic that repeats.
	return r.hash, s.random.IntN(2*s.stride - 1)
}

// Weigh implements stage.Sampler.
func (s *sampler) Weigh(ticket uint64, bytes int) {
	s.mailbox.put(record{pool: s, hash: ticket, size: uint32(bytes), weight: uint16(s.drawn), kind: replyRecord}, nil)
}

// adapt fits the stride to the traffic: after each window, or sooner in a burst.
func (s *sampler) adapt(now time.Duration) {
	s.samples++
	s.keys += s.drawn
	elapsed := now - s.windowStart
	if elapsed < strideWindow && s.samples < 2*samplesPerWindow {
		return
	}
	perWindow := float64(s.keys) * float64(strideWindow) / float64(max(elapsed, time.Microsecond))
	s.stride = int(min(1+perWindow/samplesPerWindow, maxStride))
	s.windowStart, s.samples, s.keys = now, 0, 0
}
