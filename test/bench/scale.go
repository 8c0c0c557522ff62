//go:build linux

package main

import "fmt"

const (
	growth   = 10
	scaleRow = "%-10s %-16s %15s %15s %5s %20s %15s\n"
)

// A dimension is one way in which a load can grow.
type dimension struct {
	name string
	work workload
	size func(work *workload, backends *int) *int
	// heavier says that a request is more work at the larger size.
	heavier bool
}

var dimensions = []dimension{
	{"clients", plain, func(w *workload, _ *int) *int { return &w.connections }, false},
	{"servers", plain, func(_ *workload, backends *int) *int { return backends }, false},
	{"keys in a get", get20, func(w *workload, _ *int) *int { return &w.keysPerRead }, true},
	{"pipeline depth", pipeline16, func(w *workload, _ *int) *int { return &w.pipeline }, false},
	{"value size", largeValues, func(w *workload, _ *int) *int { return &w.valueSize }, true},
}

func printScaleHeading(options) {
	fmt.Printf("\nScale: cacheproxy at the usual size and at %d times that. Work is how many times larger a request is.\n\n", growth)
	fmt.Printf(scaleRow, "protocol", "dimension", "size", "CPU µs/req", "work", "CPU ratio", "RSS MiB")
}

func (l *lab) compareScales() error {
	for _, d := range dimensions {
		if err := l.compareScale(d); err != nil {
			return fmt.Errorf("%s: %w", d.name, err)
		}
	}
	return nil
}

func (l *lab) compareScale(d dimension) error {
	defer l.closeFrom(0)
	work, servers := d.work, backendCount
	work.connections = l.connections
	size := d.size(&work, &servers)
	usual := *size
	var runners []*runner
	for _, *size = range []int{usual, usual * growth} {
		backends, err := l.startBackends(servers)
		if err != nil {
			return err
		}
		r, err := l.prepare(cacheproxy, backends, work)
		if err != nil {
			return err
		}
		runners = append(runners, r)
	}
	if err := l.race(runners, flatOut); err != nil {
		return err
	}
	small, large := runners[0], runners[1]
	both := func(of figure) string {
		return fmt.Sprintf("%.1f → %.1f", small.series(of).median(), large.series(of).median())
	}
	more := 1
	if d.heavier {
		more = growth
	}
	fmt.Printf(scaleRow, l.protocol, d.name, fmt.Sprint(usual, " → ", *size), both(cpu), fmt.Sprint(more), large.over(small, cpu).withSpread(2), both(rss))
	return nil
}
