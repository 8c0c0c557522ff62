//go:build linux

package main

import (
	"fmt"
	"time"
)

const (
	idleClients = 10_000
	// restTime lets a proxy give back what it no longer needs.
	restTime = 8 * time.Second
)

// burst asks for much more than the sockets take at once.
var burst = workload{name: "burst", connections: 500, pipeline: 32, keysPerRead: 1, valueSize: 16 << 10, keys: 1000}

func printMemoryHeading(options) {
	fmt.Printf("\nMemory: RSS at rest, with %d clients that have each made one request, then in and after a burst.\n", idleClients)
	fmt.Printf("The burst is %d more clients with pipelines of %d values of %d KiB. Each rest lasts %v.\n\n", burst.connections, burst.pipeline, burst.valueSize>>10, restTime)
	fmt.Printf("%-10s %-16s %9s %9s %13s %10s %10s\n", "protocol", "proxy", "rest MiB", "idle MiB", "B/idle client", "burst MiB", "after MiB")
}

func (l *lab) compareMemory() error {
	for _, p := range l.proxies() {
		if err := l.measureMemory(p); err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
	}
	return nil
}

func (l *lab) measureMemory(p peer) error {
	defer l.closeFrom(0)
	runners, err := l.prepareAll([]peer{p}, plain)
	if err != nil {
		return err
	}
	proxy := runners[0]
	rest := func() (usage, error) {
		time.Sleep(restTime)
		return usageOf(proxy.pid)
	}
	empty, err := rest()
	if err != nil {
		return err
	}

	crowd, err := l.connect(proxy.listen, manners{}, idleClients)
	if err != nil {
		return err
	}
	if _, err := crowd.run(proxy.script.mix(0), 0); err != nil {
		return err
	}
	idle, err := rest()
	if err != nil {
		return err
	}

	peak, err := l.sendBurst(proxy.subject)
	if err != nil {
		return err
	}
	after, err := rest()
	fmt.Printf("%-10s %-16s %9.1f %9.1f %13d %10.1f %10.1f\n", l.protocol, p.name,
		mebibytes(empty.resident), mebibytes(idle.resident), (idle.resident-empty.resident)/idleClients,
		peak.rss, mebibytes(after.resident))
	return err
}

func (l *lab) sendBurst(proxy subject) (peak sample, err error) {
	defer l.closeFrom(len(l.cleanups))
	if proxy.load, err = l.connect(proxy.listen, manners{}, burst.connections); err != nil {
		return peak, err
	}
	script := newScript(l.protocol, burst)
	if _, err := proxy.load.run(script.populate(), populateLimit); err != nil {
		return peak, err
	}
	start := time.Now()
	return proxy.watch(script.mix(0), func() (bool, error) { return time.Since(start) > time.Second, nil })
}
