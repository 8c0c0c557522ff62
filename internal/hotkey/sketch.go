package hotkey

import (
	"math"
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
	total   plan.Load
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
	for e := range s.entries {
		if e.load = e.load.Times(keep); e.load.Requests() < forgottenRate {
			e.hash, e.load = notSampled, plan.Load{}
		}
	}
}

// forgottenRate, in requests a second, is as good as none.
const forgottenRate = 0.01

func (s *sketch) entries(yield func(*entry) bool) {
	for b := range s.buckets {
		for w := range s.buckets[b] {
			if e := &s.buckets[b][w]; e.hash != notSampled && !yield(e) {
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
		e = s.lightest(r.hash)
		*e = entry{hash: r.hash, key: append(e.key[:0], key...)}
	}
	e.load = e.load.Plus(load)
}

func (s *sketch) bucket(hash uint64) *[sketchWays]entry { return &s.buckets[hash>>32%sketchBuckets] }

func (s *sketch) find(hash uint64) *entry {
	bucket := s.bucket(hash)
	for w := range bucket {
		if bucket[w].hash == hash {
			return &bucket[w]
		}
	}
	return nil
}

func (s *sketch) lightest(hash uint64) (lightest *entry) {
	bucket, least := s.bucket(hash), math.Inf(1)
	for w := range bucket {
		e := &bucket[w]
		if weight := e.load.Requests() + e.load.Bytes/bytesPerRead; weight < least {
			lightest, least = e, weight
		}
	}
	return lightest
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
