package main

import (
	"context"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/daemon/node"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A member is its own data path, with nothing in flight.
type member struct {
	node             fleet.Node
	hotKeys, reshard feature.Agent
	sampling         stage.Sampling
	// onHold, if set, is called as a hold begins.
	onHold func()

	heldSince   time.Time
	longestHold atomic.Int64 // a time.Duration
	spread      atomic.Bool
}

// identity is that of the only proxy on a host.
func identity(host string) plan.Member {
	self := fleet.NewMember(host, []plan.Need{{Pool: poolName, Protocol: protocol.Redis}})
	self.ID, self.Host, self.Admin = host+"-"+fleet.Nonce(), host, ""
	return self
}

const shownWarnings = 5

// warnings counts the lines that members log as such, and shows the first few.
type warnings struct{ atomic.Int64 }

func (w *warnings) Write(line []byte) (int, error) {
	if w.Add(1) > shownWarnings {
		return len(line), nil
	}
	return os.Stderr.Write(line)
}

func (w *warnings) log() *zap.Logger {
	return zap.New(zapcore.NewCore(zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig()), zapcore.AddSync(w), zap.WarnLevel))
}

func newMember(name, etcdAddr string, log *zap.Logger) (m *member, err error) {
	m, self := &member{}, identity(name)
	cfg := config.Etcd{Endpoints: []string{etcdAddr}, Prefix: prefix, LeaseTTL: *leaseTTL, OnDetach: config.DetachServe}
	if m.node, err = etcd.NewNode(cfg, fleet.Options{Self: self, Path: m, Steps: node.Steps(), Log: log}); err != nil {
		return nil, err
	}
	host := feature.Host{
		Scope: context.Background(), ID: self.ID, Log: log, Report: m.node.Report, ReportWithin: m.node.ReportWithin,
		Proxies: func() int { return m.node.State().Proxies },
		Answers: func(_ context.Context, target pool.Target) bool {
			return localserver.Answers(target.Address, "PING\r\n", "+PONG")() == nil
		},
		AttachedUntil: func() time.Time { return m.node.State().AttachedUntil },
	}
	m.hotKeys, m.reshard = hotkey.Feature().NewAgent(host), reshard.Feature().NewAgent(host)
	m.sampling = m.hotKeys.Sampling()
	return m, nil
}

func (m *member) run(ctx context.Context) {
	var running sync.WaitGroup
	running.Go(func() { m.hotKeys.Run(ctx) })
	running.Go(func() { m.reshard.Run(ctx) })
	m.node.Run(ctx)
	running.Wait()
}

// Apply implements fleet.DataPath.
func (m *member) Apply(view *plan.View) <-chan struct{} {
	r := view.Plan.Reshard
	switch held := r != nil && r.Phase == plan.PhaseHold; {
	case held && m.onHold != nil:
		m.onHold()
	case held && m.heldSince.IsZero():
		m.heldSince = time.Now()
	case !held && !m.heldSince.IsZero():
		m.longestHold.Store(max(m.longestHold.Load(), int64(time.Since(m.heldSince))))
		m.heldSince = time.Time{}
	}
	m.spread.Store(isSpread(view.Plan))
	drained := make(chan struct{})
	close(drained)
	m.hotKeys.Follow(view, drained)
	if stopped := m.reshard.Follow(view, drained); stopped != nil {
		return stopped
	}
	return drained
}

func (*member) ServeUntil(time.Time)       {}
func (*member) TakeServersForDown(bool)    {}
func (*member) Topology() routing.Topology { return nil }

const (
	viralKey = "viral"
	// Each member sees evenRate reads a second over a million keys, and then viralRate more of one.
	evenRate, viralRate = 20, 40
	loadInterval        = 50 * time.Millisecond
)

// A load shows made-up reads to the members' samplers.
type load struct{ viral atomic.Bool }

func startLoad(ctx context.Context, members []*member) *load {
	l, began := &load{}, time.Now()
	go func() {
		var key []byte
		for last := began; ctx.Err() == nil; wakeup.Sleep(ctx, loadInterval) {
			now, rate := time.Now(), evenRate
			if l.viral.Load() {
				rate += viralRate
			}
			for _, m := range members {
				sampler := m.sampling(m.node.State().View.Table.Pool(poolName))
				for left := int(now.Sub(last).Seconds()*float64(rate) + rand.Float64()); left > 0; left-- {
					if key = append(key[:0], viralKey...); rand.IntN(rate) < evenRate {
						key = strconv.AppendInt(key[:0], rand.Int64N(1_000_000), 10)
					}
					ticket, skip := sampler.Sample(now.Sub(began), key, false)
					sampler.Weigh(ticket, 100)
					left -= skip
				}
			}
			last = now
		}
	}()
	return l
}
