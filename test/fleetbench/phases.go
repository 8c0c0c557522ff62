package main

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// idleTime is a whole number of renewals of the default lease.
	idleTime  = 5 * time.Second
	editCount = 10
	// churnInterval is how often one member is killed and one joins.
	churnInterval = 10 * time.Second
	// slowRate is a reshard_rate at which the few keys take long enough to meet several kills.
	usualRate, slowRate = 20000, 200
	// settleTime lets the last phase's writes end.
	settleTime = 2 * time.Second
)

// settle collects garbage now, so that no phase has to.
func settle() {
	runtime.GC()
	time.Sleep(settleTime)
}

func (b *bench) idle() error {
	time.Sleep(idleTime) // for the checks that follow the last join
	settle()
	before, err := b.spent()
	if err != nil {
		return err
	}
	time.Sleep(idleTime)
	used, err := b.spentSince(before)
	b.idleRate = used.times(1 / used.seconds)
	b.addSpending("idle, each second: ", b.idleRate)
	return err
}

// edits keeps the next edit waiting, so the time between two plans is a whole barrier.
func (b *bench) edits() error {
	var before spending
	var barriers []time.Duration
	for i, last := 0, b.plans.newest(); i <= editCount; i++ {
		revision, err := b.edit(b.listed)
		if err == nil {
			err = b.awaitSettled(revision)
		}
		next := b.plans.newest()
		if i == 0 && err == nil {
			before, err = b.spent()
		} else {
			barriers = append(barriers, next.Published.Sub(last.Published))
		}
		if last = next; err != nil {
			return err
		}
	}
	used, err := b.spentSince(before)
	slices.Sort(barriers)
	b.add("edit: barrier's median and longest, ms", "%d, %d", barriers[editCount/2].Milliseconds(), barriers[editCount-1].Milliseconds())
	b.addSpending("edit, beyond idle: ", used.minus(b.idleRate.times(used.seconds)).times(1.0/editCount))
	return err
}

// reshardInChurn has the first kill come just before the edit.
func (b *bench) reshardInChurn() error {
	settle()
	if err := b.replaceVictim(); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(b.ctx)
	kills, ended := 1, make(chan error)
	go func() {
		var err error
		for tick := time.Tick(churnInterval); err == nil && ctx.Err() == nil; {
			select {
			case <-ctx.Done():
			case <-tick:
				kills, err = kills+1, b.replaceVictim()
			}
		}
		ended <- err
	}()
	b.rate = slowRate
	err := b.reshard("reshard in churn: ")
	b.rate = usualRate
	stop()
	err = errors.Join(err, <-ended)
	b.add("reshard in churn: members killed", "%d", kills)
	return errors.Join(err, b.awaitFenced())
}

func (b *bench) replaceVictim() (err error) {
	b.victim.kill()
	b.victim, err = b.startGuest(plainRole)
	return err
}

// awaitFenced has an edit wait out whoever was killed last.
func (b *bench) awaitFenced() (err error) {
	for i := 0; i < 2 && err == nil; i++ {
		var revision int64
		if revision, err = b.edit(b.listed); err == nil {
			err = b.awaitSettled(revision)
		}
	}
	return err
}

// deathInHold is the worst moment for a kill: the hold waits for a member that never answers.
func (b *bench) deathInHold() error {
	if _, err := b.startGuest(dyingRole); err != nil {
		return err
	}
	settle()
	return b.reshard("death in the hold: ")
}

// reshard adds the spare server, or removes it.
func (b *bench) reshard(label string) error {
	for _, m := range b.members {
		m.longestHold.Store(0)
	}
	if err := b.proxy.ask(); err != nil {
		return err
	}
	began, first := time.Now(), len(b.plans.since(0))
	revision, err := b.edit(2*firstServers + 1 - b.listed)
	if err == nil {
		err = b.awaitSettled(revision)
	}
	took := time.Since(began)
	var seen traffic
	err = errors.Join(err, b.proxy.ask(&seen.slowest, &seen.failed, &seen.wrong))
	lifted, longest, barrier := 0, int64(0), time.Duration(0)
	for _, p := range b.plans.since(first) {
		if r := p.Reshard; r != nil {
			if lifted = max(lifted, r.LiftedHolds); r.HoldID != "" {
				barrier = p.Published.Sub(r.Since)
			}
		}
	}
	for _, m := range b.members {
		longest = max(longest, m.longestHold.Load())
	}
	b.add(label+"seconds, and holds lifted", "%.1f, %d", took.Seconds(), lifted)
	b.add(label+"the last hold's barrier, ms", "%d", barrier.Milliseconds())
	b.add(label+"longest hold on any member, ms", "%d", time.Duration(longest).Milliseconds())
	b.add(label+"slowest request through the proxy, ms", "%d", seen.slowest.Milliseconds())
	b.add(label+"requests failed, and values wrong or lost", "%d, %d", seen.failed, seen.wrong)
	return err
}

// viralKey times a key from its first read until every member reads it from copies.
func (b *bench) viralKey() error {
	ctx, stop := context.WithCancel(b.ctx)
	defer stop()
	load := startLoad(ctx, b.members)
	settle()
	before, err := b.spent()
	if err != nil {
		return err
	}
	began, first := time.Now(), len(b.plans.since(0))
	load.viral.Store(true)
	if err := b.awaitMembers("the key to be spread", func(m *member) bool { return m.spread.Load() }); err != nil {
		return err
	}
	b.add("viral key: spread on every member, ms", "%d", time.Since(began).Milliseconds())
	time.Sleep(idleTime)
	used, err := b.spentSince(before)
	plans := b.plans.since(first)
	spreading := plans[slices.IndexFunc(plans, func(p published) bool { return isSpread(p.Plan) })]
	b.add("viral key: announced and activated after, ms", "%d, %d", plans[0].Published.Sub(began).Milliseconds(), spreading.Published.Sub(began).Milliseconds())
	b.add("viral key: bytes of the plan, and of its change", "%d, %d", spreading.size, spreading.changeSize)
	b.add("viral key: plans, and etcd requests beyond idle", "%d, %.0f", len(plans), used.minus(b.idleRate.times(used.seconds)).requests)
	return err
}

func isSpread(p *plan.Plan) bool {
	return slices.ContainsFunc(p.HotKeys, func(key plan.HotKey) bool { return string(key.Key) == viralKey && len(key.ActiveServers()) > 0 })
}
