package failover

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
)

const (
	// minCleanupTimeout allows for a cleanup being many requests' worth of work.
	minCleanupTimeout = 2 * time.Second
	// The pause after a failed cleanup doubles each time.
	minCleanupPause = 500 * time.Millisecond
	maxCleanupPause = 4 * time.Second
)

// A monitor is one server's breaker, and the goroutine that probes and cleans it.
type monitor struct {
	target pool.Target
	client pool.Client
	agent  *agent
	log    *zap.Logger

	stop    context.CancelFunc // nil while stopped; under the agent's lock
	running sync.Mutex         // keeps a run from overlapping the one that was stopped

	failures wakeup.Signal // a request failed
	plans    wakeup.Signal // the plan changed or drained
	timeout  atomic.Int64
	watched  atomic.Bool

	verdict        atomic.Uint32
	trips, cleaned atomic.Uint64
}

// Failed implements pool.Breaker. A failure only prompts a probe.
func (m *monitor) Failed() { m.failures.Send() }

// Open implements pool.Breaker.
func (m *monitor) Open() bool { return Verdict(m.verdict.Load()) == Down }

func (m *monitor) run(ctx context.Context) {
	m.running.Lock()
	defer m.running.Unlock()
	defer m.plans.Send() // in case this run took a signal meant for the next
	defer m.client.Close()
	defer m.verdict.Store(uint32(Unsure))
	var health Health
	var due <-chan time.Time       // nil while the server is left alone
	var cleanupPause time.Duration // zero unless the last cleanup failed
	var cleanupFailed time.Time
	for ctx.Err() == nil {
		failures := m.failures
		if due != nil && health.Verdict() != Healthy {
			failures = nil // probes are under way, at their own pace
		}
		probe := true
		select {
		case <-ctx.Done():
			return
		case <-failures:
		case <-due:
		case <-m.plans:
			probe = due == nil && m.watched.Load()
		}
		if probe {
			m.probe(ctx, &health)
			if due = time.After(health.Pause()); health.Verdict() == Healthy && !m.watched.Load() {
				due = nil
				m.client.Close()
			}
		}
		if health.Verdict() == Down {
			cleanupPause = 0
		}
		if health.Verdict() != Healthy || !m.watched.Load() || time.Since(cleanupFailed) < cleanupPause {
			continue
		}
		m.agent.tracker.Cleared(m.target)
		err := m.clean(ctx)
		if err == nil || ctx.Err() != nil {
			cleanupPause = 0
			continue
		}
		if cleanupPause == 0 {
			m.log.Error("cannot clean the server, so it stays out of service; retrying", zap.Error(err))
		}
		cleanupPause, cleanupFailed = min(max(2*cleanupPause, minCleanupPause), maxCleanupPause), time.Now()
	}
}

func (m *monitor) probe(ctx context.Context, health *Health) {
	before := health.Verdict()
	timeout, began := max(time.Duration(m.timeout.Load()), minProbeTimeout), time.Now()
	err := m.ping(ctx, timeout)
	switch {
	case ctx.Err() != nil:
	case err == nil, isFull(err), hungUp(m.target, err) && m.servesOthers(ctx, began.Add(timeout)):
		health.Passed(time.Now())
	default:
		health.Failed(began, time.Now(), timeout)
	}
	verdict := health.Verdict()
	if verdict == before {
		return
	}
	m.verdict.Store(uint32(verdict))
	if verdict == Down {
		m.trips.Add(1)
		m.log.Warn("breaker opened: the server fails its probes", zap.Error(err))
	} else if before == Down {
		m.log.Info("breaker closed: the server passes its probes")
	}
	m.agent.news.Send()
}

func (m *monitor) servesOthers(ctx context.Context, by time.Time) bool {
	ctx, cancel := context.WithDeadline(ctx, by)
	defer cancel()
	return m.agent.Answers(ctx, m.target)
}

func (m *monitor) clean(ctx context.Context) error {
	defer m.agent.news.Send()
	for m.agent.Attached() { // first: a proxy is attached again only once it has the newest plan
		cleanup, found := m.agent.tracker.NextCleanup(m.target)
		if !found {
			break
		}
		timeout := max(time.Duration(m.timeout.Load()), minCleanupTimeout)
		if err := m.perform(ctx, cleanup, timeout); err != nil {
			if ctx.Err() == nil {
				m.agent.tracker.Failed(cleanup, summarize(err))
			}
			return err
		}
		m.agent.tracker.Done(cleanup)
		if cleanup.round != "" { // the round deletes a trial's keys again
			m.cleaned.Add(uint64(len(cleanup.Keys)))
		}
		if cleanup.Flush {
			m.log.Warn("flushed the server")
		}
	}
	return nil
}
