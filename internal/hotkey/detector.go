package hotkey

import (
	"context"
	"hash/maphash"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// HarvestInterval is how often Harvest should be called.
	HarvestInterval = 125 * time.Millisecond
	// maxReportBytes bounds the keys in a member record. Busy pools share it.
	maxReportBytes = 128 << 10
)

// A Detector measures the keys of one process. The loops only hand it samples;
// one other goroutine does the rest by calling Harvest.
type Detector struct {
	seed      maphash.Seed
	mailboxes []*mailbox
	sleeper   sleeper
	pools     map[string]*watch // those with recent load
	harvested time.Time
}

type watch struct {
	sketch   sketch
	reporter reporter
}

// NewDetector returns a detector whose first interval starts now.
func NewDetector(now time.Time) *Detector {
	return &Detector{seed: maphash.MakeSeed(), pools: map[string]*watch{}, harvested: now, sleeper: sleeper{wake: wakeup.New()}}
}

// Sampling returns the samplers of one more loop. Call it before any Harvest.
func (d *Detector) Sampling() stage.Sampling {
	return d.sampling(rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())))
}

func (d *Detector) sampling(random *rand.Rand) stage.Sampling {
	box := newMailbox(&d.sleeper)
	d.mailboxes = append(d.mailboxes, box)
	// A sampler carries over to the next plan, which is often a hot key's doing.
	var samplers []*sampler
	return func(pool *routing.Pool) stage.Sampler {
		if pool.HotKeys.Mode == routing.HotKeysOff {
			return nil
		}
		samplers = append(samplers, make([]*sampler, max(0, pool.Index+1-len(samplers)))...)
		if s := samplers[pool.Index]; s == nil || s.name != pool.Name {
			samplers[pool.Index] = &sampler{name: pool.Name, mailbox: box, seed: d.seed, random: random, stride: 1, drawn: 1}
		}
		return samplers[pool.Index]
	}
}

// Harvest takes in the loops' samples. If that calls for new reports from this
// one of so many proxies, it returns them and true.
func (d *Detector) Harvest(now time.Time, view *plan.View, proxies int) (reports []plan.Report, changed bool) {
	d.absorb(max(now.Sub(d.harvested), time.Millisecond))
	d.harvested = now

	for name, w := range d.pools {
		pool := view.Table.Pool(name)
		if pool == nil || pool.HotKeys.Mode == routing.HotKeysOff || w.sketch.total.Requests() < forgottenRate {
			changed = changed || w.reporter.report.Total != plan.Load{}
			delete(d.pools, name)
			continue
		}
		before := w.reporter.report.Total
		wanted := slices.ContainsFunc(view.Plan.HotKeys, func(key plan.HotKey) bool { return key.Pool == name })
		revised := w.reporter.revise(&w.sketch, limits{
			threshold: thresholdFor(pool, w.sketch.total, max(proxies, 1), false),
			warm:      thresholdFor(pool, w.sketch.total, max(proxies, 1), wanted),
			maxBytes:  maxReportBytes / len(d.pools),
			wanted:    wanted,
		}, now)
		changed = changed || revised && before.Plus(w.reporter.report.Total) != plan.Load{}
	}
	if !changed {
		return nil, false
	}
	for _, name := range slices.Sorted(maps.Keys(d.pools)) {
		if report := d.pools[name].reporter.report; report.Total != (plan.Load{}) {
			reports = append(reports, report)
		}
	}
	return reports, true
}

// awaitLoad returns at once if any pool has recent load, and otherwise at the
// next sample or when ctx ends.
func (d *Detector) awaitLoad(ctx context.Context) {
	if len(d.pools) > 0 {
		return
	}
	d.sleeper.asleep.Store(true)
	select {
	case <-d.sleeper.wake:
		d.harvested = time.Now()
	case <-ctx.Done():
	}
}

func (d *Detector) absorb(elapsed time.Duration) {
	for _, w := range d.pools {
		w.sketch.age(elapsed)
	}
	var from *sampler
	var into *watch
	for _, box := range d.mailboxes {
		box.collect(func(r record, key []byte) {
			if r.pool != from {
				from = r.pool
				if into = d.pools[from.name]; into == nil {
					into = &watch{reporter: reporter{report: plan.Report{Pool: from.name}}}
					into.sketch.age(elapsed)
					d.pools[from.name] = into
				}
			}
			into.sketch.add(r, key)
		})
	}
}
