package combine

import (
	"bytes"
	"hash/maphash"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// maxKeys bounds a pool's write-hot keys on one loop.
	maxKeys = 64

	// A window ends after so many samples or so long, whichever is first.
	windowSamples = 2048
	windowTime    = time.Second

	// A key turns write-hot with leastSamples of its writes in one window, if they stand for
	// leastWrites and for min_rate/rateShare a second, and it has under readsPerWrite reads
	// to each. It stays so while it has a quarter of that.
	leastSamples  = 8
	leastWrites   = 32
	rateShare     = 10
	readsPerWrite = 8
	coolShare     = 4

	tallies = 512
)

// heat finds one pool's write-hot keys from one loop's samples. That takes no word from
// the fleet, since combining concerns no other loop.
type heat struct {
	keys    map[string]*hotKey
	tallies *[tallies]tally // nil until a write is sampled
	samples int
	since   time.Duration
	// commands is roughly what the loop has lately sent to the pool.
	commands int
}

// A tally counts one key's samples in a window.
type tally struct {
	hash          uint32
	samples       int32 // of writes
	reads, writes int32
}

type hotKey struct {
	name       []byte
	tally      tally
	restsUntil time.Duration // it is not combined until then
	pace
}

func (t *tally) add(write bool, weight int) {
	if write {
		t.samples++
		t.writes += int32(weight)
	} else {
		t.reads += int32(weight)
	}
}

// reaches reports whether the key has one such share of what makes it hot.
func (t *tally) reaches(share int32, elapsed time.Duration, minRate int) bool {
	writes := t.writes * share
	return t.samples*share >= leastSamples && writes >= leastWrites && t.reads < t.writes*readsPerWrite &&
		float64(writes)*rateShare >= float64(minRate)*elapsed.Seconds()
}

func (h *heat) notice(now time.Duration, name []byte, write bool, weight, minRate int) {
	if h.samples++; h.samples > windowSamples || now-h.since > windowTime {
		h.endWindow(now, minRate)
	}
	h.commands += weight
	if key := h.keys[string(name)]; key != nil {
		key.tally.add(write, weight)
		return
	}
	if h.tallies == nil {
		if !write {
			return
		}
		h.tallies, h.keys = new([tallies]tally), map[string]*hotKey{}
	}
	hash := maphash.Bytes(seed, name)
	switch t := &h.tallies[hash%tallies]; {
	case t.hash == uint32(hash>>32):
		t.add(write, weight)
		if t.reaches(1, now-h.since, minRate) && len(h.keys) < maxKeys && len(name) <= routing.MaxHotKeySize {
			h.keys[string(name)] = &hotKey{name: bytes.Clone(name), tally: *t}
			*t = tally{}
		}
	case !write:
	case t.samples > 1: // the key with more writes keeps the tally
		t.samples--
	default:
		*t = tally{hash: uint32(hash >> 32), samples: 1, writes: int32(weight)}
	}
}

func (h *heat) endWindow(now time.Duration, minRate int) {
	for name, key := range h.keys {
		if !key.tally.reaches(coolShare, now-h.since, minRate) {
			delete(h.keys, name)
		}
		key.tally = tally{}
		key.commands /= 2
	}
	if h.tallies != nil {
		clear(h.tallies[:])
	}
	h.samples, h.since, h.commands = 0, now, h.commands/2
}
