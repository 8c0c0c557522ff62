package main

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/daemon/node"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

type traffic int32

const (
	noTraffic   traffic = iota
	evenTraffic         // over a million keys
	hotTraffic          // the same, but hotKeys draw half of it
)

const hotKeys = 10

type simulatedFleet struct {
	traffic atomic.Int32
	// warnings counts lost sessions and leases, which mean that the machine is too slow.
	warnings atomic.Int64
}

func (f *simulatedFleet) join(ctx context.Context, number int, cfg config.Etcd) error {
	silent := zapcore.NewCore(zapcore.NewJSONEncoder(zapcore.EncoderConfig{}), zapcore.AddSync(io.Discard), zap.WarnLevel)
	log := zap.New(silent, zap.Hooks(func(zapcore.Entry) error { f.warnings.Add(1); return nil }))
	self := fleet.NewMember(fmt.Sprint("simulated:", number), []plan.Need{{Pool: poolName, Protocol: protocol.Redis}})
	member, err := etcd.NewNode(cfg, fleet.Options{Self: self, Path: emptyPath{}, Steps: node.Steps(), Log: log})
	if err != nil {
		return err
	}
	go member.Run(ctx)
	go f.serve(ctx, member, rand.New(rand.NewPCG(uint64(number), 0)))
	return nil
}

// serve shows made-up reads to a detector, and reports what that finds.
func (f *simulatedFleet) serve(ctx context.Context, member fleet.Node, random *rand.Rand) {
	began := time.Now()
	detector := hotkey.NewDetector(began)
	sampling := detector.Sampling()
	var key []byte
	for last := began; ctx.Err() == nil; {
		time.Sleep(hotkey.HarvestInterval)
		now, state, traffic := time.Now(), member.State(), traffic(f.traffic.Load())
		requests := int(now.Sub(last).Seconds()*float64(*rate) + random.Float64())
		if last = now; traffic == noTraffic || state.View == nil {
			continue
		}
		sampler := sampling(state.View.Table.Pool(poolName))
		for i := 0; i < requests; i++ {
			among := 1_000_000
			if traffic == hotTraffic && random.IntN(2) == 0 {
				among = hotKeys
			}
			key = strconv.AppendInt(key[:0], int64(random.IntN(among)), 10)
			ticket, skip := sampler.Sample(now.Sub(began), key, false)
			sampler.Weigh(ticket, 100)
			i += skip
		}
		if reports, changed := detector.Harvest(now, state.View, state.Proxies); changed {
			member.Report(func(m *plan.Member) { m.Reports = reports })
		}
	}
}

// emptyPath is a data path with nothing in flight.
type emptyPath struct{}

func (emptyPath) Apply(*plan.View) <-chan struct{} {
	drained := make(chan struct{})
	close(drained)
	return drained
}

func (emptyPath) ServeUntil(time.Time)       {}
func (emptyPath) TakeServersForDown(bool)    {}
func (emptyPath) Topology() routing.Topology { return nil }
