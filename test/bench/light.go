//go:build linux

package main

import (
	"fmt"
	"slices"
)

const lightRow = "%-10s %6s %-16s %20s %18s %20s %18s\n"

// lightRates leave the proxy asleep between requests, so that each pays for waking it.
var lightRates = []float64{20, 200, 2000}

func printLightHeading(options) {
	fmt.Printf("\nLight load: the %q workload at fixed rates. Ratios are over twemproxy.\n\n", plain)
	fmt.Printf(lightRow, "protocol", "req/s", "proxy", "CPU µs/req", "CPU ratio", "p50 µs", "p50 ratio")
}

func (l *lab) compareLight() error {
	runners, err := l.prepareAll(l.proxies(), plain)
	if err != nil {
		return err
	}
	yardstick := runners[slices.IndexFunc(runners, func(r *runner) bool { return r.name == twemproxy.name })]
	for _, rate := range lightRates {
		if err := l.race(runners, func() (float64, error) { return rate, nil }); err != nil {
			return err
		}
		for _, r := range runners {
			fmt.Printf(lightRow, l.protocol, fmt.Sprint(rate), r.name, r.series(cpu).withSpread(0), r.over(yardstick, cpu).withSpread(2),
				r.series(p50).withSpread(0), r.over(yardstick, p50).withSpread(2))
		}
	}
	return nil
}
