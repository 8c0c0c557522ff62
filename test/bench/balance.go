//go:build linux

package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/test/bench/skew"
)

const (
	balanceValueSize = 32
	balancePipeline  = 64

	calmTime   = 2 * time.Second // of Zipf reads alone
	settleTime = 3 * time.Second // from the key turning viral to the measurement
	glance     = 100 * time.Millisecond

	balanceRow = "%-10s %-11s %11v %9s %13s %13s %13s\n"
)

func (o options) balanceHotKeys() string {
	if o.minRate == 0 {
		return "mode: copy"
	}
	return fmt.Sprintf("mode: copy, min_rate: %d", o.minRate)
}

// A spread is how evenly one proxy loaded the servers.
type spread struct {
	requests int
	elapsed  time.Duration
	commands skew.Counts
	after    time.Duration // until the viral key was spread, or 0 if it was not
}

func printBalanceHeading(opts options) {
	fmt.Printf("\nBalance: %d backends; %d%% of reads for one viral key, the rest Zipf over %d keys; pipelines of %d.\n",
		skew.Shards, skew.ViralPercent, skew.Keys, balancePipeline)
	fmt.Printf("cacheproxy has hot_keys: {%s}.\n", opts.balanceHotKeys())
	fmt.Printf("Commands are the backends' own counts over %v, from %v after the key turns viral.\n", opts.balanceTime(), settleTime)
	fmt.Printf("It is spread once no backend runs half as many commands as it has reads, over %v.\n\n", glance)
	fmt.Printf(balanceRow, "protocol", "proxy", "connections", "req/s", "commands/req", "busiest/mean", "spread after")
}

func (o options) balanceTime() time.Duration { return time.Duration(o.rounds) * o.duration }

// compareBalance prints a row for each proxy and number of connections.
func (l *lab) compareBalance() error {
	backends, err := l.startBackends(skew.Shards)
	if err != nil {
		return err
	}
	withCopies := ours{hotKeys: l.balanceHotKeys()}.named("cacheproxy")
	withNearCache := ours{hotKeys: l.balanceHotKeys(), pool: "near_cache: {ttl: 1s}"}.named("near cache")
	for _, samePlacement := range [][]peer{{withCopies, withNearCache}, {twemproxy}} {
		if err := l.storeAll(samePlacement[0], backends); err != nil {
			return fmt.Errorf("%s: %w", samePlacement[0].name, err)
		}
		for _, p := range samePlacement {
			for _, connections := range slices.Compact([]int{1, l.connections}) {
				s, err := l.measureSpread(p, backends, connections)
				if err != nil {
					return fmt.Errorf("%s: %w", p.name, err)
				}
				after := "never"
				if s.after > 0 {
					after = fmt.Sprintf("%.1f s", s.after.Seconds())
				}
				fmt.Printf(balanceRow, l.protocol, p.name, connections,
					fmt.Sprintf("%.0f", float64(s.requests)/s.elapsed.Seconds()),
					fmt.Sprintf("%.3f", float64(s.commands.Total())/float64(s.requests)),
					fmt.Sprintf("%.3f", s.commands.BusiestOverMean()), after)
			}
		}
	}
	return nil
}

func (l *lab) storeAll(p peer, backends []string) error {
	defer l.closeFrom(len(l.cleanups))
	proxy, err := l.launch(p, backends, l.connections)
	if err != nil {
		return err
	}
	_, err = proxy.load.run(everyKey(skew.Viral+1, func(b *batch, key int) {
		b.add(l.protocol.write(item(key, balanceValueSize)))
	}), populateLimit)
	return err
}

// measureSpread starts a proxy of its own, which knows of no hot key yet.
func (l *lab) measureSpread(p peer, backends []string, connections int) (s spread, err error) {
	defer l.closeFrom(len(l.cleanups))
	proxy, err := l.launch(p, backends, connections)
	if err != nil {
		return s, err
	}
	if _, err := proxy.load.run(l.reads(skew.Draw(1, 0)), calmTime); err != nil {
		return s, err
	}
	viral := l.reads(skew.Draw(2, skew.ViralPercent))
	var after time.Duration
	for start := time.Now(); time.Since(start) < settleTime; {
		if s, err = l.observe(proxy, viral, balancePipeline, glance); err != nil {
			return s, err
		}
		if viralReads := s.requests * skew.ViralPercent / 100; after == 0 && slices.Max(s.commands) < viralReads/2 {
			after = time.Since(start)
		}
	}
	s, err = l.observe(proxy, viral, balancePipeline, l.balanceTime())
	s.after = after
	return s, err
}

func (l *lab) observe(proxy subject, load source, pipeline int, duration time.Duration) (spread, error) {
	before, err := skew.Count(l.protocol.name, proxy.backends)
	if err != nil {
		return spread{}, err
	}
	start := time.Now()
	batches, err := proxy.load.run(load, duration)
	if err != nil {
		return spread{}, err
	}
	elapsed := time.Since(start)
	after, err := skew.Count(l.protocol.name, proxy.backends)
	if err != nil {
		return spread{}, err
	}
	return spread{requests: len(batches) * pipeline, elapsed: elapsed, commands: after.Since(before)}, nil
}

// reads spells each request as it is drawn, since a script of a million keys
// would be slow to make and mostly unused.
func (l *lab) reads(draw func() int) source {
	head := l.protocol.readHead(1)
	return func(b *batch) {
		for range balancePipeline {
			b.add(head)
			b.add(l.protocol.readItem(item(draw(), balanceValueSize)))
			b.add(l.protocol.readTail)
		}
	}
}
