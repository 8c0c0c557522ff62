//go:build linux

package main

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	warmUp = 200 * time.Millisecond

	// leadIn precedes a turn at a skewed shape, since keys cool while others take theirs.
	leadIn = 600 * time.Millisecond

	// populateLimit is far more than writing every key takes.
	populateLimit = time.Minute
)

// A runner is a proxy with its load, and what each of its turns measured.
type runner struct {
	subject
	name    string
	ours    bool
	script  *script
	samples []sample
}

// A sample is what one turn measured.
type sample struct {
	throughput float64 // requests a second
	p50, p99   float64 // µs from a batch's start to its last reply byte
	cpu        float64 // µs of the proxy's CPU a request
	rss        float64 // MiB at the end of the turn
}

// prepare starts a peer and warms it up. Each peer places keys in its own way,
// so each writes them all.
func (l *lab) prepare(p peer, backends []string, work workload) (*runner, error) {
	s, err := l.launch(p, backends, cmp.Or(work.connections, l.connections))
	r := &runner{subject: s, name: p.name, ours: p.ours, script: newScript(l.protocol, work)}
	if err == nil {
		_, err = s.load.run(r.script.populate(), populateLimit)
	}
	if err == nil {
		_, err = s.load.run(r.script.mix(0), warmUp)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", p.name, err)
	}
	return r, nil
}

// prepareAll puts the peers before the same fresh backends.
func (l *lab) prepareAll(peers []peer, work workload) ([]*runner, error) {
	backends, err := l.startBackends(cmp.Or(work.servers, backendCount))
	runners := make([]*runner, len(peers))
	for i := 0; i < len(peers) && err == nil; i++ {
		runners[i], err = l.prepare(peers[i], backends, work)
	}
	return runners, err
}

// A pace gives a round's rate in batches a second, or 0 for as many as are answered.
type pace func() (rate float64, err error)

func flatOut() (float64, error) { return 0, nil }

// race gives each runner a turn in every round.
func (l *lab) race(runners []*runner, pace pace) error {
	for _, r := range runners {
		r.samples = nil
	}
	order := rand.New(rand.NewPCG(1, 1))
	for round := range l.rounds {
		rate, err := pace()
		if err != nil {
			return err
		}
		// None always goes first, or always inherits the same one's caches.
		for _, turn := range order.Perm(len(runners)) {
			r := runners[turn]
			if err := r.takeTurn(uint64(round), rate, l.duration); err != nil {
				return fmt.Errorf("%s: %w", r.name, err)
			}
		}
	}
	return nil
}

func (r *runner) takeTurn(seed uint64, rate float64, duration time.Duration) error {
	if shape := r.script.shape; shape != nil && shape.exponent > 1 {
		if err := r.settle(leadIn); err != nil {
			return err
		}
	}
	before, err := usageOf(r.pid)
	if err != nil {
		return err
	}
	start := time.Now()
	var latencies []time.Duration
	if rate == 0 {
		latencies, err = r.load.run(r.script.mix(seed), duration)
	} else {
		latencies, err = r.load.runAtRate(r.script.mix(seed), rate, duration)
	}
	if err != nil {
		return err
	}
	elapsed := time.Since(start)
	after, err := usageOf(r.pid)

	slices.Sort(latencies)
	requests := float64(len(latencies) * r.script.pipeline)
	r.samples = append(r.samples, sample{
		throughput: requests / elapsed.Seconds(),
		p50:        microseconds(latencies[len(latencies)/2]),
		p99:        microseconds(latencies[len(latencies)*99/100]),
		cpu:        microseconds(after.cpu-before.cpu) / requests,
		rss:        mebibytes(after.resident),
	})
	return err
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

func mebibytes(bytes int) float64 { return float64(bytes) / (1 << 20) }
