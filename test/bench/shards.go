//go:build linux

package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/test/bench/skew"
)

const (
	shardsConnections = 48
	shardsPipeline    = 8

	shardsRow = "%-10s %-11s %-11s %9s %13s %13s %14s\n"
)

func printShardsHeading(opts options) {
	fmt.Printf("\nShards: Twitter's shapes on %d backends, from %d connections in pipelines of %d, at default settings.\n", skew.Shards, shardsConnections, shardsPipeline)
	fmt.Printf("Commands are the backends' own counts, fills included, over %v after %v of load.\n", opts.balanceTime(), settleTime)
	fmt.Printf("A fair share is the clients' requests over the number of backends.\n\n")
	fmt.Printf(shardsRow, "protocol", "workload", "proxy", "req/s", "commands/req", "busiest/mean", "busiest/fair")
}

func (l *lab) compareShards() error {
	backends, err := l.startBackends(skew.Shards)
	if err != nil {
		return err
	}
	for _, work := range l.workloads {
		if work.shape == nil {
			continue
		}
		work.connections, work.pipeline = shardsConnections, shardsPipeline
		for _, p := range slices.DeleteFunc(l.proxies(), func(p peer) bool { return !p.ours && p.name != twemproxy.name }) {
			if err := l.measureShards(p, backends, work); err != nil {
				return fmt.Errorf("%s: %w", work, err)
			}
		}
	}
	return nil
}

func (l *lab) measureShards(p peer, backends []string, work workload) error {
	defer l.closeFrom(len(l.cleanups))
	r, err := l.prepare(p, backends, work)
	if err == nil {
		err = r.settle(settleTime)
	}
	if err != nil {
		return err
	}
	s, err := l.observe(r.subject, r.script.mix(2), work.pipeline, l.balanceTime())
	if err != nil {
		return err
	}
	perRequest := float64(s.commands.Total()) / float64(s.requests)
	fmt.Printf(shardsRow, l.protocol, work, p.name, fmt.Sprintf("%.0f", float64(s.requests)/s.elapsed.Seconds()),
		fmt.Sprintf("%.3f", perRequest), fmt.Sprintf("%.3f", s.commands.BusiestOverMean()),
		fmt.Sprintf("%.3f", perRequest*s.commands.BusiestOverMean()))
	return nil
}

// settle gives a proxy that looks for hot keys the time to find them.
func (r *runner) settle(duration time.Duration) error {
	if !r.ours {
		return nil
	}
	_, err := r.load.run(r.script.mix(1), duration)
	return err
}
