package main

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// A planLog has every plan. It watches no member, which would add to etcd's work.
type planLog struct {
	mu    sync.Mutex
	plans []published
}

type published struct {
	*plan.Plan
	size, changeSize int
}

func watchPlans(ctx context.Context, client *clientv3.Client) *planLog {
	l := &planLog{plans: []published{{Plan: &plan.Plan{}}}}
	go func() {
		for response := range client.Watch(ctx, prefix+"/plan", clientv3.WithPrefix(), clientv3.WithRev(1)) {
			l.mu.Lock()
			for _, event := range response.Events {
				switch value := event.Kv.Value; string(event.Kv.Key) {
				case prefix + "/plan":
					if p, err := plan.Decode[plan.Plan](value); err == nil {
						l.plans = append(l.plans, published{Plan: p, size: len(value)})
					}
				case prefix + "/plan-change":
					l.plans[len(l.plans)-1].changeSize = len(value)
				}
			}
			l.mu.Unlock()
		}
	}()
	return l
}

// since returns all but the first n.
func (l *planLog) since(n int) []published {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.plans[n:]
}

func (l *planLog) newest() *plan.Plan {
	all := l.since(0)
	return all[len(all)-1].Plan
}

// spending is what has been used up. CPU is in seconds.
type spending struct {
	seconds                        float64
	requests, events, bytes        float64 // of etcd
	etcdCPU, leaderCPU, membersCPU float64
}

func (s spending) minus(t spending) spending {
	return spending{
		s.seconds - t.seconds, s.requests - t.requests, s.events - t.events, s.bytes - t.bytes,
		s.etcdCPU - t.etcdCPU, s.leaderCPU - t.leaderCPU, s.membersCPU - t.membersCPU,
	}
}

func (s spending) times(f float64) spending {
	return spending{s.seconds * f, s.requests * f, s.events * f, s.bytes * f, s.etcdCPU * f, s.leaderCPU * f, s.membersCPU * f}
}

func (b *bench) addSpending(label string, s spending) {
	b.add(label+"etcd's requests", "%.0f", s.requests)
	b.add(label+"etcd's watch events", "%.0f", s.events)
	b.add(label+"etcd's KiB in and out", "%.0f", s.bytes/1024)
	b.add(label+"etcd's CPU, ms", "%.0f", s.etcdCPU*1000)
	b.add(label+"leader's CPU, ms", "%.1f", s.leaderCPU*1000)
	b.add(label+"all other members' CPU, ms", "%.0f", s.membersCPU*1000)
}

func (b *bench) spentSince(before spending) (spending, error) {
	now, err := b.spent()
	return now.minus(before), err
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
	sum := func(name string) (total float64) {
		for _, series := range families[name].GetMetric() {
			total += series.GetCounter().GetValue()
		}
		return total
	}
	s := spending{
		seconds:  float64(time.Now().UnixMicro()) / 1e6,
		requests: sum("grpc_server_msg_received_total"), events: sum("etcd_debugging_mvcc_events_total"),
		bytes:   sum("etcd_network_client_grpc_sent_bytes_total") + sum("etcd_network_client_grpc_received_bytes_total"),
		etcdCPU: sum("process_cpu_seconds_total"), membersCPU: ownCPU(),
	}
	s.leaderCPU, err = b.leader.cpu()
	return s, err
}

func ownCPU() float64 {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // fails only on bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}
