//go:build linux

package main

import (
	"fmt"
	"slices"
)

const row = "%-10s %-11s %-11s %9s %8s %8s %22s %8s %22s\n"

func printMethod(opts options, proxyCPU int) {
	fmt.Printf("%d backends, %d connections, %d%% reads; the proxy on CPU %d and all else off it.\n",
		backendCount, opts.connections, readPercent, proxyCPU)
	fmt.Printf("Medians (least-most) of %d interleaved rounds of %v. Latency is that of a whole pipeline.\n",
		opts.rounds, opts.duration)
	fmt.Printf("CPU ratio is a proxy's CPU per request over %s's in the same round.\n", peers[0].name)
	fmt.Printf("No key is hot. %q is cacheproxy with hot_keys.mode off, so its ratio shows what sampling costs.\n\n", withoutSampling.name)
	fmt.Printf(row, "protocol", "workload", "proxy", "req/s", "p50 µs", "p99 µs", "CPU µs/req", "RSS MiB", "CPU ratio")
}

func printComparison(protocol dialect, work workload, samples [][]sample) {
	for i, peer := range peers {
		var throughput, p50, p99, cpu, rss, ratio series
		for round, s := range samples[i] {
			throughput = append(throughput, s.throughput)
			p50 = append(p50, s.p50)
			p99 = append(p99, s.p99)
			cpu = append(cpu, s.cpu)
			rss = append(rss, s.rss)
			ratio = append(ratio, s.cpu/samples[0][round].cpu)
		}
		comparison := ""
		if i > 0 {
			comparison = ratio.withSpread(3)
		}
		fmt.Printf(row, protocol, work, peer.name,
			throughput.median(0), p50.median(0), p99.median(0), cpu.withSpread(2), rss.median(1), comparison)
	}
}

// A series is one figure across the rounds.
type series []float64

func (s series) median(decimals int) string {
	sorted := slices.Sorted(slices.Values(s))
	return fmt.Sprintf("%.*f", decimals, (sorted[(len(s)-1)/2]+sorted[len(s)/2])/2)
}

func (s series) withSpread(decimals int) string {
	return fmt.Sprintf("%s (%.2f-%.2f)", s.median(decimals), slices.Min(s), slices.Max(s))
}
