package node

import (
	"context"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/failover"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/counter"
	"github.com/cacheproxy/cacheproxy/internal/namespace"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/proxy"
	"github.com/cacheproxy/cacheproxy/internal/proxy/clustermode"
	"github.com/cacheproxy/cacheproxy/internal/proxy/routingprefix"
	"github.com/cacheproxy/cacheproxy/internal/replica"
	"github.com/cacheproxy/cacheproxy/internal/reshard"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// features lists them in the order that a request meets them, from the client inwards.
func features() []feature.Feature {
	return []feature.Feature{
		clustermode.Feature(),
		routingprefix.Feature(),
		namespace.Feature(),
		counter.Feature(),
		hotkey.Feature(),
		reshard.Feature(),
		failover.Feature(),
		replica.Feature(),
		namespace.Caps(),
	}
}

// Steps returns what a leader runs for the features.
func Steps() (steps []feature.Step) {
	for _, f := range slices.Backward(features()) {
		steps = append(steps, f.Step)
	}
	return steps
}

// agents are the features at work in one node.
type agents []feature.Agent

func newAgents(host feature.Host) (all agents) {
	for _, f := range features() {
		if f.NewAgent != nil {
			all = append(all, f.NewAgent(host))
		}
	}
	return all
}

// plugInto gives the data path what the agents have for its event loops.
func (all agents) plugInto(options *proxy.Options) {
	options.Features = func() (stages []stage.Feature) {
		for _, a := range all {
			if a.Stages != nil {
				stages = append(stages, a.Stages()...)
			}
		}
		return stages
	}
	for _, a := range all {
		if a.Sampling != nil {
			options.Sampling = a.Sampling
		}
		if a.Breaker != nil {
			options.Breakers = a.Breaker
		}
	}
}

// follow returns a channel that closes once both the data path and the agents are
// done with older plans.
func (all agents) follow(view *plan.View, drained <-chan struct{}) <-chan struct{} {
	done := drained
	for _, a := range all {
		if a.Follow == nil {
			continue
		}
		if stopped := a.Follow(view, drained); stopped != nil {
			done = afterBoth(done, stopped)
		}
	}
	return done
}

func afterBoth(a, b <-chan struct{}) <-chan struct{} {
	both := make(chan struct{})
	go func() {
		<-a
		<-b
		close(both)
	}()
	return both
}

func (all agents) run(ctx context.Context) {
	var running sync.WaitGroup
	for _, a := range all {
		if a.Run != nil {
			running.Go(func() { a.Run(ctx) })
		}
	}
	running.Wait()
}
