package daemon

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard"
	"github.com/cacheproxy/cacheproxy/internal/reshard/memcachemove"
	"github.com/cacheproxy/cacheproxy/internal/reshard/redismove"
)

func newReshardAgent(answers pool.Pinger, log *zap.Logger) reshardAgent {
	doubts := &memcachemove.Doubts{}
	movers := reshard.Movers{protocol.Redis: redismove.New(), protocol.Memcached: memcachemove.New(doubts.Note)}
	return reshardAgent{reshard.NewAgent(movers, answers, log), doubts}
}

type reshardAgent struct {
	*reshard.Agent
	doubts *memcachemove.Doubts
}

func (a reshardAgent) Run(ctx context.Context, node fleet.Node) {
	a.doubts.ReportTo(func(doubt plan.FillFailure) { node.Report(func(m *plan.Member) { m.FillFailure = doubt }) })
	a.Agent.Run(ctx, reshardFleet{node})
}

type reshardFleet struct{ node fleet.Node }

func (f reshardFleet) ID() string               { return f.node.State().ID }
func (f reshardFleet) AttachedUntil() time.Time { return f.node.State().AttachedUntil }

func (f reshardFleet) Report(report plan.ReshardReport) {
	f.node.Report(func(m *plan.Member) { m.Reshard = report })
}

// afterStragglers makes a barrier wait for the sweep of an earlier plan too.
func (a reshardAgent) afterStragglers(drained <-chan struct{}) <-chan struct{} {
	stopped := a.Straggling()
	if stopped == nil {
		return drained
	}
	both := make(chan struct{})
	go func() {
		<-drained
		<-stopped
		close(both)
	}()
	return both
}
