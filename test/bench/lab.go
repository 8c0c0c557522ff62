//go:build linux

package main

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/localserver"
)

const (
	backendCount = 4
	warmUp       = 200 * time.Millisecond

	// populateLimit is far more than writing every key takes.
	populateLimit = time.Minute
)

// A lab runs one workload on fresh backends and proxies, so that no workload
// inherits another's memory.
type lab struct {
	options
	dir      string
	proxyCPU int
	protocol dialect

	backends []string
	cleanups []func()
}

// A subject is a running peer and the connections to it.
type subject struct {
	pid           int
	listen, admin string
	load          *generator
}

// A sample is what one turn measured.
type sample struct {
	throughput float64 // requests a second
	p50, p99   float64 // µs from sending a batch to its last reply byte
	cpu        float64 // µs of the proxy's CPU a request
	rss        float64 // MiB at the end of the turn
}

func (l *lab) startBackends(count int) error {
	for range count {
		addr, err := l.reserve()
		if err != nil {
			return err
		}
		if _, err := l.start(l.protocol.backend(addr)); err != nil {
			return err
		}
		l.backends = append(l.backends, addr)
	}
	return nil
}

// compare prints a row for each peer, from a sample of each round.
func (l *lab) compare(work workload) error {
	if err := l.startBackends(backendCount); err != nil {
		return err
	}
	script := newScript(l.protocol, work)
	subjects := make([]subject, len(peers))
	for i, peer := range peers {
		var err error
		if subjects[i], err = l.prepare(peer, script); err != nil {
			return fmt.Errorf("%s: %w", peer.name, err)
		}
	}

	samples := make([][]sample, len(peers))
	for round := range l.rounds {
		for turn := range peers {
			i := (round + turn) % len(peers) // no peer always goes first
			measured, err := subjects[i].measure(script, uint64(round), l.duration)
			if err != nil {
				return fmt.Errorf("%s: %w", peers[i].name, err)
			}
			samples[i] = append(samples[i], measured)
		}
	}
	printComparison(l.protocol, work, samples)
	return nil
}

// prepare starts a peer and warms it up. Each peer places keys in its own way,
// so each writes them all.
func (l *lab) prepare(p peer, script *script) (subject, error) {
	s, err := l.launch(p, l.connections)
	if err != nil {
		return s, err
	}
	if _, err = s.load.run(script.populate(), populateLimit); err == nil {
		_, err = s.load.run(script.mix(0), warmUp)
	}
	return s, err
}

func (l *lab) launch(p peer, connections int) (subject, error) {
	listen, err := l.reserve()
	if err != nil {
		return subject{}, err
	}
	admin, err := l.reserve()
	if err != nil {
		return subject{}, err
	}
	spec, err := p.configure(l, listen, admin)
	if err != nil {
		return subject{}, err
	}
	spec.Args = append([]string{"--cpu-list", strconv.Itoa(l.proxyCPU), spec.Program}, spec.Args...)
	spec.Program = "taskset"
	server, err := l.start(spec)
	if err != nil {
		return subject{}, err
	}
	load, err := newGenerator(listen, connections)
	if err != nil {
		return subject{}, err
	}
	l.cleanups = append(l.cleanups, load.close)
	return subject{pid: server.Pid(), listen: listen, admin: admin, load: load}, nil
}

func (s subject) measure(script *script, seed uint64, duration time.Duration) (sample, error) {
	cpuBefore, err := cpuTime(s.pid)
	if err != nil {
		return sample{}, err
	}
	start := time.Now()
	latencies, err := s.load.run(script.mix(seed), duration)
	if err != nil {
		return sample{}, err
	}
	elapsed := time.Since(start)
	cpuAfter, err := cpuTime(s.pid)
	if err != nil {
		return sample{}, err
	}
	rss, err := residentBytes(s.pid)

	slices.Sort(latencies)
	requests := float64(len(latencies) * script.pipeline)
	return sample{
		throughput: requests / elapsed.Seconds(),
		p50:        microseconds(latencies[len(latencies)/2]),
		p99:        microseconds(latencies[len(latencies)*99/100]),
		cpu:        microseconds(cpuAfter-cpuBefore) / requests,
		rss:        float64(rss) / (1 << 20),
	}, err
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

func (l *lab) reserve() (addr string, err error) {
	port, err := localserver.ReservePort()
	if err != nil {
		return "", err
	}
	l.cleanups = append(l.cleanups, port.Release)
	return port.Addr, nil
}

func (l *lab) start(spec localserver.Spec) (*localserver.Server, error) {
	server, err := localserver.Start(spec)
	if err == nil {
		// Nothing here is worth the wait for a clean exit.
		l.cleanups = append(l.cleanups, server.Stop, server.Kill)
	}
	return server, err
}

// closeFrom undoes all but the first kept things that the lab set up.
func (l *lab) closeFrom(kept int) {
	for _, cleanup := range slices.Backward(l.cleanups[kept:]) {
		cleanup()
	}
	l.cleanups = l.cleanups[:kept]
}
