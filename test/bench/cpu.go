//go:build linux

package main

import (
	"cmp"
	"fmt"
	"slices"
)

const (
	cpuHeading = "%-10s %-11s %-16s %9s %8s %8s %22s %8s %20s\n"
	cpuRow     = "%-10s %-11s %-16s %9.0f %8.0f %8.0f"
)

func printCPUHeading(opts options) {
	fmt.Printf("\nCPU: %d backends, %d connections, %d%% reads, except as a workload's name says. Latency is that of a whole pipeline.\n", backendCount, opts.connections, readPercent)
	fmt.Println("The clusters have the shapes of Twitter's, from github.com/twitter/cache-trace (CC-BY 4.0).")
	fmt.Printf("The ratio is a proxy's CPU per request over cacheproxy's. %q is one backend and no proxy.\n\n", direct.name)
	printCPUColumns()
}

func printCPUColumns() {
	fmt.Printf(cpuHeading, "protocol", "workload", "proxy", "req/s", "p50 µs", "p99 µs", "CPU µs/req", "RSS MiB", "CPU ratio")
}

func (l *lab) compareCPU() error {
	for _, work := range l.workloads {
		peers := l.proxies()
		if work.isBasic() {
			peers = append(peers, withoutIOURing, direct)
		}
		runners, err := l.prepareAll(peers, work)
		if err == nil {
			err = l.race(runners, flatOut)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", work, err)
		}
		for _, r := range runners {
			l.printCPU(r, runners[0])
		}
		l.printLead(runners)
		if work.isBasic() {
			l.bars.add(l.protocol, work, runners[:len(l.proxies())])
		}
		l.closeFrom(0)
	}
	return nil
}

// printLead compares the first runner with the best of the other projects' proxies.
func (l *lab) printLead(runners []*runner) {
	first := runners[0]
	rivals := slices.DeleteFunc(slices.Clone(runners), func(r *runner) bool { return r.ours || r.pid == 0 })
	best := slices.MinFunc(rivals, func(a, b *runner) int { return cmp.Compare(a.over(first, cpu).median(), b.over(first, cpu).median()) })
	lead, verdict := best.over(first, cpu), "met"
	if lead.median() < first.script.floor {
		verdict = "MISSED"
	}
	fmt.Printf("%-10s %-11s best peer, %s: %s; floor %.2f %s\n\n", l.protocol, first.script.name, best.name, lead.withSpread(2), first.script.floor, verdict)
}

func (l *lab) printCPU(r, yardstick *runner) {
	fmt.Printf(cpuRow, l.protocol, r.script.name, r.name, r.series(throughput).median(), r.series(p50).median(), r.series(p99).median())
	if r.pid != 0 {
		fmt.Printf(" %22s %8.1f", r.series(cpu).withSpread(2), r.series(rss).median())
		if r != yardstick {
			fmt.Printf(" %20s", r.over(yardstick, cpu).withSpread(3))
		}
	}
	fmt.Println()
}
