package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// A meter watches the fleet's keys. A barrier runs from when the leader decided on
// a plan until the watch has shown every proxy's record with that plan drained.
type meter struct {
	mu      sync.Mutex
	seen    reading
	plan    *plan.Plan
	drained map[string]bool // the members that have drained plan
	// revision is that of the document in the last plan to pass its barrier.
	revision int64
	err      error
}

type reading struct {
	writes, plans, copiedKeys int
	barriers                  []time.Duration
}

func startMeter(ctx context.Context, client *clientv3.Client) *meter {
	m := &meter{}
	go func() {
		for response := range client.Watch(ctx, prefix, clientv3.WithPrefix(), clientv3.WithRev(1)) {
			m.mu.Lock()
			for _, event := range response.Events {
				m.seen.writes++
				if event.Type == clientv3.EventTypePut && m.err == nil {
					m.err = m.note(string(event.Kv.Key), event.Kv.Value)
				}
			}
			m.mu.Unlock()
		}
	}()
	return m
}

func (m *meter) note(key string, value []byte) (err error) {
	if key == prefix+"/plan" {
		m.seen.plans++
		m.drained = map[string]bool{}
		m.plan, err = plan.Decode[plan.Plan](value)
		return err
	}
	if !strings.HasPrefix(key, prefix+"/members/") || m.plan == nil || m.drained[key] {
		return nil
	}
	member, err := plan.Decode[plan.Member](value)
	if err != nil || member.Drained != m.plan.Generation {
		return err
	}
	if m.drained[key] = true; len(m.drained) == *proxies {
		m.seen.barriers = append(m.seen.barriers, time.Since(m.plan.Published))
		m.revision = m.plan.Routing.Revision
	}
	return nil
}

// take returns what was seen since the last call.
func (m *meter) take() (seen reading) {
	m.mu.Lock()
	defer m.mu.Unlock()
	seen, m.seen = m.seen, reading{}
	if m.plan != nil {
		for _, key := range m.plan.HotKeys {
			seen.copiedKeys += min(len(key.ActiveServers()), 1)
		}
	}
	return seen
}

func (m *meter) awaitDrained(revision int64) error {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		m.mu.Lock()
		done, err := m.revision == revision, m.err
		m.mu.Unlock()
		if done || err != nil {
			return err
		}
	}
	return errors.New("the fleet did not pass a barrier in " + patience.String())
}

// spending is what has been used up to some time. CPU is in seconds.
type spending struct {
	at                     time.Time
	reads, etcdCPU, ownCPU float64
}

func (b *bench) spent() (spending, error) {
	response, err := (&http.Client{Timeout: patience}).Get("http://" + b.etcdAddr + "/metrics")
	if err != nil {
		return spending{}, err
	}
	defer response.Body.Close()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(response.Body)
	if err != nil {
		return spending{}, fmt.Errorf("etcd's metrics: %w", err)
	}
	s := spending{at: time.Now()}
	for _, series := range families["process_cpu_seconds_total"].GetMetric() {
		s.etcdCPU += series.GetCounter().GetValue()
	}
	for _, series := range families["grpc_server_started_total"].GetMetric() {
		for _, label := range series.GetLabel() {
			if label.GetValue() == "Range" {
				s.reads += series.GetCounter().GetValue()
			}
		}
	}
	var usage syscall.Rusage
	err = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	s.ownCPU = time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
	return s, err
}
