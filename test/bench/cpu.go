//go:build linux

package main

import "fmt"

const (
	cpuHeading = "%-10s %-11s %-16s %9s %8s %8s %22s %8s %20s\n"
	cpuRow     = "%-10s %-11s %-16s %9.0f %8.0f %8.0f"
)

func printCPUHeading(opts options) {
	fmt.Printf("\nCPU: %d backends, %d connections, %d%% reads. Latency is that of a whole pipeline.\n", backendCount, opts.connections, readPercent)
	fmt.Printf("The ratio is a proxy's CPU per request over cacheproxy's. %q is one backend and no proxy.\n\n", direct.name)
	printCPUColumns()
}

func printCPUColumns() {
	fmt.Printf(cpuHeading, "protocol", "workload", "proxy", "req/s", "p50 µs", "p99 µs", "CPU µs/req", "RSS MiB", "CPU ratio")
}

func (l *lab) compareCPU() error {
	for _, work := range l.workloads {
		runners, err := l.prepareAll(append(l.proxies(), withoutIOURing, direct), work)
		if err == nil {
			err = l.race(runners, flatOut)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", work, err)
		}
		for _, r := range runners {
			l.printCPU(r, runners[0])
		}
		l.bars.add(l.protocol, work, runners[:len(l.proxies())])
		l.closeFrom(0)
	}
	return nil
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
