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
// Heat here is against this proxy's part of the fleet's bar.
const (
	// A report lists the keys of at least listedHeat. It takes surge times that
	// for a key to cause a report, so keys near either line cause none.
	listedHeat = 0.25
	// minSamples is the least evidence on which a key is listed.
	minSamples = 6
	// maxListed bounds the keys in a pool's report.
	maxListed = 128

	// A rise by the factor surge is reported at once. A rise by drift, or a fall
	// by surge, is reported once it has lasted for patience.
	surge    = 2
	drift    = 1.5
	patience = 2 * time.Second
	// Estimates lag a change, so for settling afterwards a rise by refinement or
	// a fall by surge is reported at once, and a last report ends that time.
	settling   = 2 * time.Second
	refinement = 1.25
	// vanished is the factor of a fall that counts however few the samples were.
	vanished = 8
	// A change must also exceed so many standard deviations of sampling error.
	confidence = 4
	// reportGap is the least time between two reports.
	reportGap = 250 * time.Millisecond
)

// A reporter keeps one pool's report close enough to its sketch.
type reporter struct {
	report plan.Report
	total  claim
	keys   map[uint64]*claim // by hash
	// cutoff is the heat under which the report leaves keys out.
	cutoff float64

	written   time.Time
	settledAt time.Time // zero once settled
}

// A claim is a reported load.
type claim struct {
	load       plan.Load
	wrongSince time.Time // zero while it is about right
}

// A verdict is how a claim compares with the present estimate.
type verdict uint8

const (
	stands  verdict = iota
	inexact         // worth correcting while settling
	wrong
)

// terms are what a report is made under.
type terms struct {
	bar      bar
	maxBytes int
	// wanted is set if the leader needs the pool's total even without keys.
	wanted bool
}

// revise reports whether it replaced the report.
func (r *reporter) revise(s *sketch, t terms, now time.Time) bool {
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

func (r *reporter) judge(s *sketch, t terms, now time.Time) verdict {
	worst := stands
	// A pool with no hot key goes unreported. Once reported it stays so while it
	// has load, or the leader's total would depend on its own decisions.
	if t.wanted || r.total.load != (plan.Load{}) {
		worst = r.total.judge(s.total, s.totalGrain(), t.bar, now)
	}
	for hash, claim := range r.keys {
		var load plan.Load
		if e := s.find(hash); e != nil {
			load = e.load
		}
		grain := s.keyGrain(load.Plus(claim.load))
		worst = max(worst, claim.judge(load, grain, t.bar, now))
	}
	entry := surge * max(r.cutoff, listedHeat)
	for e := range s.entries {
		if t.bar.heat(e.load) < entry || r.keys[e.hash] != nil {
			continue
		}
		grain := s.keyGrain(e.load)
		if e.load.Requests() >= minSamples*grain.requests &&
			(exceeds(e.load.Requests(), entry*t.bar.requests, grain.requests) || exceeds(e.load.Bytes, entry*t.bar.bytes, grain.bytes)) {
			return wrong
		}
	}
	return worst
}

func (c *claim) judge(load plan.Load, g grain, b bar, now time.Time) verdict {
	// Writes matter long before they are hot: they decide whether to copy.
	writeBar := max(b.requests, load.Reads) / writeHotRatio
	var surged, grew, drifted, fell bool
	for _, m := range [...]struct{ was, is, bar, grain float64 }{
		{c.load.Reads, load.Reads, b.requests, g.requests},
		{c.load.Writes, load.Writes, writeBar, g.requests},
		{c.load.Bytes, load.Bytes, b.bytes, g.bytes},
	} {
		was := max(m.was, listedHeat*m.bar)
		surged = surged || exceeds(m.is, surge*was, m.grain)
		drifted = drifted || m.is >= coolHeat*m.bar && exceeds(m.is, drift*was, m.grain)
		grew = grew || m.is >= coolHeat*m.bar && exceeds(m.is, refinement*was, m.grain/confidence)
		fell = fell || m.was >= listedHeat*m.bar && exceeds(m.was/surge, m.is, m.grain) ||
			m.was >= coolHeat*m.bar && m.is < m.was/vanished
	}
	if !drifted && !fell {
		c.wrongSince = time.Time{}
	} else if c.wrongSince.IsZero() {
		c.wrongSince = now
	}
	switch {
	case surged || !c.wrongSince.IsZero() && now.Sub(c.wrongSince) >= patience:
		return wrong
	case grew || fell:
		return inexact
	}
	return stands
}

// exceeds reports whether a is above b by more than sampling error. The square
// root of a count of random events has a standard deviation of one half.
func exceeds(a, b, grain float64) bool {
	return math.Sqrt(a)-math.Sqrt(b) > confidence*math.Sqrt(grain)/2
}

func (r *reporter) write(s *sketch, t terms, now time.Time) {
	r.written, r.cutoff, r.keys = now, 0, map[uint64]*claim{}
	r.total, r.report = claim{}, plan.Report{Pool: r.report.Pool}
	if t.bar.heat(s.total) < listedHeat {
		return
	}
	r.total.load, r.report.Total = s.total, s.total.Rounded()

	var listed []*entry
	least := minSamples * s.totalGrain().requests
	for e := range s.entries {
		if t.bar.heat(e.load) >= listedHeat && e.load.Requests() >= least {
			listed = append(listed, e)
		}
	}
	slices.SortFunc(listed, func(a, b *entry) int { return cmp.Compare(t.bar.heat(b.load), t.bar.heat(a.load)) })
	room := t.maxBytes
	for i, e := range listed {
		if room -= storedSize(e.key); room < 0 || i == maxListed {
			r.cutoff = t.bar.heat(e.load)
			break
		}
		r.keys[e.hash] = &claim{load: e.load}
		r.report.Keys = append(r.report.Keys, plan.KeyLoad{Key: bytes.Clone(e.key), Load: e.load.Rounded()})
	}
}

// storedSize bounds what a key and its load take in a record.
func storedSize(key []byte) int {
	const fields = 160
	return fields + len(key)*4/3
}
