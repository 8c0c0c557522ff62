package hotkey

import (
	"math"
	"math/bits"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// halfLife is how fast the sketch forgets.
	halfLife = 500 * time.Millisecond
	// A sketch tracks sketchBuckets × sketchWays keys of a pool.
	sketchBuckets = 512
	sketchWays    = 8
)

// A sketch estimates the recent load of a pool's heaviest keys in fixed memory.
// A key has one bucket, where it takes the place of the lightest. It inherits
// nothing from that one, so a stream of one-off keys never adds up to a hot one.
type sketch struct {
	buckets [sketchBuckets][sketchWays]entry
	// used has a bit for each way that is taken, so a light load is quick to walk.
	used  [sketchBuckets]uint8
	total plan.Load
	// The variances of total, from which the sampling error of any key follows.
	requestVariance, byteVariance float64
	// gain turns a count in the current interval into a rate.
	gain float64
}

type entry struct {
	hash uint64 // notSampled if the entry is free
	load plan.Load
	key  []byte
}

// age starts the count of an interval that lasted so long.
func (s *sketch) age(elapsed time.Duration) {
	keep := math.Exp2(-float64(elapsed) / float64(halfLife))
	s.gain = (1 - keep) / elapsed.Seconds()
	s.total = s.total.Times(keep)
	s.requestVariance *= keep * keep
	s.byteVariance *= keep * keep
	for b, used := range &s.used {
		for ; used != 0; used &= used - 1 {
			w := bits.TrailingZeros8(used)
			e := &s.buckets[b][w]
			if e.load = e.load.Times(keep); e.load.Requests() < forgottenRate {
				e.hash, e.load = notSampled, plan.Load{}
				s.used[b] &^= 1 << w
			}
		}
	}
}

// forgottenRate, in requests a second, is as good as none.
const forgottenRate = 0.01

func (s *sketch) entries(yield func(*entry) bool) {
	for b, used := range &s.used {
		for ; used != 0; used &= used - 1 {
			if !yield(&s.buckets[b][bits.TrailingZeros8(used)]) {
				return
			}
		}
	}
}

func (s *sketch) add(r record, key []byte) {
	var load plan.Load
	switch rate := float64(r.weight) * s.gain; r.kind {
	case readRecord:
		load.Reads = rate
	case writeRecord:
		load.Writes = rate
	case replyRecord:
		load.Bytes = rate * float64(r.size)
	}
	s.total = s.total.Plus(load)
	s.requestVariance += load.Requests() * load.Requests()
	s.byteVariance += load.Bytes * load.Bytes
	if r.hash == notSampled {
		return
	}
	e := s.find(r.hash)
	if e == nil {
		if r.kind == replyRecord {
			return
		}
		e = s.takeLightest(r.hash)
		*e = entry{hash: r.hash, key: append(e.key[:0], key...)}
	}
	e.load = e.load.Plus(load)
}

func bucketOf(hash uint64) uint64 { return hash >> 32 % sketchBuckets }

func (s *sketch) bucket(hash uint64) *[sketchWays]entry { return &s.buckets[bucketOf(hash)] }

func (s *sketch) find(hash uint64) *entry {
	bucket := s.bucket(hash)
	for w := range bucket {
		if bucket[w].hash == hash {
			return &bucket[w]
		}
	}
	return nil
}

func (s *sketch) takeLightest(hash uint64) *entry {
	bucket, lightest, least := s.bucket(hash), 0, math.Inf(1)
	for w := range bucket {
		e := &bucket[w]
		if weight := e.load.Requests() + e.load.Bytes/bytesPerRead; weight < least {
			lightest, least = w, weight
		}
	}
	s.used[bucketOf(hash)] |= 1 << lightest
	return &bucket[lightest]
}

// A resolution is the load that one sample accounts for: an estimate is as exact as
// a count of load ÷ resolution random events.
type resolution struct{ requests, bytes float64 }

func (s *sketch) totalResolution() resolution {
	return resolution{s.requestVariance / max(s.total.Requests(), forgottenRate), s.byteVariance / max(s.total.Bytes, 1)}
}

func (s *sketch) keyResolution(load plan.Load) resolution {
	requests := s.totalResolution().requests
	return resolution{requests, requests * load.Bytes / max(load.Reads, forgottenRate)}
}
