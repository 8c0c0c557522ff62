//go:build linux

package main

import (
	"fmt"
	"slices"
)

const latencyRow = "%-10s %-14s %-16s %9s %20s %20s %18s %18s\n"

func printLatencyHeading(opts options) {
	fmt.Printf("\nLatency of the %q workload: on one connection, and on %d at half the rate that twemproxy reaches.\n", plain, opts.connections)
	fmt.Printf("At the fixed rate, a request's time runs from when it was due. Ratios are over twemproxy.\n\n")
	fmt.Printf(latencyRow, "protocol", "load", "proxy", "req/s", "p50 µs", "p99 µs", "p50 ratio", "p99 ratio")
}

func (l *lab) compareLatency() error {
	peers := append(l.proxies(), direct)
	yardstick := slices.IndexFunc(peers, func(p peer) bool { return p.name == twemproxy.name })
	report := func(load string, runners []*runner, pace pace) error {
		if err := l.race(runners, pace); err != nil {
			return err
		}
		for _, r := range runners {
			fmt.Printf(latencyRow, l.protocol, load, r.name, fmt.Sprintf("%.0f", r.series(throughput).median()),
				r.series(p50).withSpread(0), r.series(p99).withSpread(0),
				r.over(runners[yardstick], p50).withSpread(2), r.over(runners[yardstick], p99).withSpread(2))
		}
		return nil
	}

	alone := plain
	alone.connections = 1
	runners, err := l.prepareAll(peers, alone)
	if err != nil {
		return err
	}
	if err := report("one connection", runners, flatOut); err != nil {
		return err
	}
	l.closeFrom(0)

	// The machine's speed drifts, so each round measures twemproxy's limit afresh.
	// A second one does that, or the first would start its turns warmer than the rest.
	if runners, err = l.prepareAll(append(peers, twemproxy), plain); err != nil {
		return err
	}
	gauge := runners[len(peers)]
	return report("fixed rate", runners[:len(peers)], func() (float64, error) {
		if err := gauge.takeTurn(0, 0, l.duration); err != nil {
			return 0, err
		}
		return gauge.samples[len(gauge.samples)-1].throughput / 2, nil
	})
}
