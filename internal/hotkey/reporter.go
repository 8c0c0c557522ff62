package hotkey

import (
	"bytes"
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// Every new report is a write to etcd, so one stands until it is plainly wrong.
// A score here is against this proxy's part of the fleet's threshold.
const (
	// A report lists the keys of at least listedScore. It takes surge times that
	// for a key to cause a report, so keys near either line cause none.
	listedScore = 0.25
	// minSamples is the least evidence on which a key is listed.
	minSamples = 6
	// maxListed bounds the keys in a pool's report.
	maxListed = 128

	// A rise by the factor surge is reported at once. A rise by drift, or a fall
	// by surge, is reported once it has lasted for driftTime.
	surge     = 2
	drift     = 1.5
	driftTime = 2 * time.Second
	// Estimates lag a change, so for settling afterwards a rise by refinement or
	// a fall by surge is reported at once, and a last report ends that time.
	settling   = 2 * time.Second
	refinement = 1.25
	// collapse is the factor of a fall that counts however few the samples were.
	collapse = 8
	// A change must also exceed so many standard deviations of sampling error.
	confidence = 4
	// reportGap is the least time between two reports.
	reportGap = 250 * time.Millisecond
)

// A reporter keeps one pool's report close enough to its sketch.
type reporter struct {
	report plan.Report
	total  figure
	keys   map[uint64]*figure // by hash
	// cutoff is the score under which the report leaves keys out.
	cutoff float64

	written   time.Time
	settledAt time.Time // zero once settled
}

// A figure is a reported load.
type figure struct {
	load       plan.Load
	wrongSince time.Time // zero while it is about right
}

// A verdict is how a figure compares with the present estimate.
type verdict uint8

const (
	stands  verdict = iota
	inexact         // worth correcting while settling
	wrong
)

// limits are what a report is made under.
type limits struct {
	threshold threshold
	// warm may be lower. Keys that reach only it are too many and too rarely sampled to
	// cause reports, and are listed in those that others cause.
	warm     threshold
	maxBytes int
	// wanted is set if the leader needs the pool's total even without keys.
	wanted bool
}

// revise reports whether it replaced the report.
func (r *reporter) revise(s *sketch, t limits, now time.Time) bool {
	verdict, unsettled := r.judge(s, t, now), !r.settledAt.IsZero()
	switch {
	case now.Sub(r.written) < reportGap:
		return false
	case verdict == wrong:
		r.settledAt = now.Add(settling)
	case unsettled && !now.Before(r.settledAt):
		r.settledAt = time.Time{}
	case !unsettled || verdict == stands:
		return false
	}
	r.write(s, t, now)
	return true
}

func (r *reporter) judge(s *sketch, t limits, now time.Time) verdict {
	worst := stands
	// A pool with no hot key goes unreported. Once reported it stays so while it
	// has load, or the leader's total would depend on its own decisions.
	if t.wanted || r.total.load != (plan.Load{}) {
		worst = r.total.judge(s.total, s.totalResolution(), t.threshold, now)
	}
	for hash, figure := range r.keys {
		var load plan.Load
		if e := s.find(hash); e != nil {
			load = e.load
		}
		resolution := s.keyResolution(load.Plus(figure.load))
		worst = max(worst, figure.judge(load, resolution, t.threshold, now))
	}
	entry := surge * max(r.cutoff, listedScore)
	for e := range s.entries {
		if t.threshold.score(e.load) < entry || r.keys[e.hash] != nil {
			continue
		}
		resolution := s.keyResolution(e.load)
		if e.load.Requests() >= minSamples*resolution.requests &&
			(exceeds(e.load.Requests(), entry*t.threshold.requests, resolution.requests) || exceeds(e.load.Bytes, entry*t.threshold.bytes, resolution.bytes)) {
			return wrong
		}
	}
	return worst
}

func (c *figure) judge(load plan.Load, g resolution, b threshold, now time.Time) verdict {
	// Writes matter long before they are hot: they decide whether to copy.
	writeThreshold := max(b.requests, load.Reads) / writeHotRatio
	var surged, grew, drifted, fell bool
	for _, m := range [...]struct{ was, is, threshold, resolution float64 }{
		{c.load.Reads, load.Reads, b.requests, g.requests},
		{c.load.Writes, load.Writes, writeThreshold, g.requests},
		{c.load.Bytes, load.Bytes, b.bytes, g.bytes},
	} {
		was := max(m.was, listedScore*m.threshold)
		surged = surged || exceeds(m.is, surge*was, m.resolution)
		drifted = drifted || m.is >= coolScore*m.threshold && exceeds(m.is, drift*was, m.resolution)
		grew = grew || m.is >= coolScore*m.threshold && exceeds(m.is, refinement*was, m.resolution/confidence)
		fell = fell || m.was >= listedScore*m.threshold && exceeds(m.was/surge, m.is, m.resolution) ||
			m.was >= coolScore*m.threshold && m.is < m.was/collapse
	}
	if !drifted && !fell {
		c.wrongSince = time.Time{}
	} else if c.wrongSince.IsZero() {
		c.wrongSince = now
	}
	switch {
	case surged || !c.wrongSince.IsZero() && now.Sub(c.wrongSince) >= driftTime:
		return wrong
	case grew || fell:
		return inexact
	}
	return stands
}

// exceeds reports whether a is above b by more than sampling error. The square
// root of a count of random events has a standard deviation of one half.
func exceeds(a, b, resolution float64) bool {
	return math.Sqrt(a)-math.Sqrt(b) > confidence*math.Sqrt(resolution)/2
}

func (r *reporter) write(s *sketch, t limits, now time.Time) {
	r.written, r.cutoff, r.keys = now, 0, map[uint64]*figure{}
	r.total, r.report = figure{}, plan.Report{Pool: r.report.Pool}
	if t.threshold.score(s.total) < listedScore {
		return
	}
	r.total.load, r.report.Total = s.total, s.total.Rounded()

	var listed []*entry
	least := minSamples * s.totalResolution().requests
	for e := range s.entries {
		if t.warm.score(e.load) >= listedScore && e.load.Requests() >= least {
			listed = append(listed, e)
		}
	}
	slices.SortFunc(listed, func(a, b *entry) int { return cmp.Compare(t.threshold.score(b.load), t.threshold.score(a.load)) })
	room := t.maxBytes
	for i, e := range listed {
		if room -= storedSize(e.key); room < 0 || i == maxListed {
			r.cutoff = t.threshold.score(e.load)
			break
		}
		r.keys[e.hash] = &figure{load: e.load}
		r.report.Keys = append(r.report.Keys, plan.KeyLoad{Key: bytes.Clone(e.key), Load: e.load.Rounded()})
	}
}

// storedSize bounds what a key and its load take in a record.
func storedSize(key []byte) int {
	const fields = 160
	return fields + len(key)*4/3
}
