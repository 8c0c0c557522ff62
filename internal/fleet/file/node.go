// Package file runs a fleet of one from a routing file.
//
// Without etcd, only the servers can remember a plan across a restart, or show that
// other proxies use them too. peers.go takes up and stores that plan, and
// watchdog.go stops this proxy before another can take it for gone.
package file

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/filewatch"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// A node leads a fleet of one.
type node struct {
	*fleet.Follower
	name   string
	reload <-chan os.Signal

	accepted reading
	versions int64
	input    leader.Input
	driver   *fleet.Driver
	survey   atomic.Pointer[fleet.Survey]

	peers    stamp.Peers
	watchdog watchdog
	// joined is false while the plan in force, if any, may not be the one that the servers remember.
	joined bool
	// missedSome is set if a server did not answer the last attempt to join.
	missedSome bool
	// busy is set while the plan in force moves or diverts keys.
	busy            bool
	refusedFailover bool // as last logged
}

// A reading is the file's text, or why it could not be read.
type reading struct{ text, failure string }

// NewNode reads the routing file, and fails unless it can be put in force. A
// signal on reload has it read again at once.
func NewNode(name string, reload <-chan os.Signal, o fleet.Options) (fleet.Node, error) {
	n := &node{Follower: fleet.NewFollower(o, stamp.Files), name: name, reload: reload, input: leader.Input{Alone: true}}
	n.peers = stamp.Peers{Self: stamp.Heartbeat{Proxy: o.Self.ID, AdminSocket: o.Self.AdminSocket}, Successor: o.Successor, Visited: n.visited}
	n.Update(func(s *fleet.State) { s.Leading = true })
	n.survey.Store(&fleet.Survey{})
	n.accept(n.read())
	err := n.input.Newest.Err
	if err == nil {
		err = plan.CheckNeeds(o.Self.Needs, n.input.Newest.Table)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return n, nil
}

// Run implements fleet.Node.
func (n *node) Run(ctx context.Context) {
	ticks := filewatch.Ticks(ctx, n.name)
	previous := n.accepted
	n.driver = n.NewDriver(ctx, stamp.HeartbeatInterval)
	// The heartbeat, not the stamp's epoch, is what holds others back, so a stamp is always put back.
	n.driver.Stamper.Peers, n.driver.Stamper.MayServe = &n.peers, func() bool { return true }
	for {
		var retry <-chan time.Time
		if n.lead(ctx); !n.joined {
			retry = time.After(stamp.HeartbeatInterval / 2)
		}
		select {
		case <-retry:
		case <-n.driver.Changed:
		case <-fleet.Deadline(&n.input):
		case <-ctx.Done():
			n.peers.Leave(n.answering())
			return
		case <-n.Draining:
			n.Drained()
		case <-n.News:
			n.TakeNews()
		case <-n.reload:
			// What a document was rejected for, such as strays, may have been put right.
			if previous = n.read(); previous != n.accepted || n.input.Plan != nil && n.input.Plan.Rejection != nil {
				n.accept(previous)
			}
		case tick := <-ticks:
			// Half of a file being written in place can be a valid document with fewer
			// servers, so a change must hold for two readings.
			current := n.read()
			tick <- current == previous && current.failure == ""
			if current != previous {
				previous = current
			} else if current != n.accepted {
				n.accept(current)
			}
		}
	}
}

// Survey implements fleet.Node.
func (n *node) Survey(context.Context) (fleet.Survey, error) { return *n.survey.Load(), nil }

func (n *node) read() reading {
	text, err := yamlfile.ReadFile(n.name)
	if err != nil {
		return reading{failure: err.Error()}
	}
	return reading{text: string(text)}
}

func (n *node) accept(r reading) {
	n.accepted = r
	n.versions++
	if r.failure != "" {
		n.input.Newest = leader.Parsed{Err: fmt.Errorf("cannot read the routing file: %s", r.failure)}
		return
	}
	n.input.Newest = leader.Parse(plan.Document{Revision: n.versions, Text: r.text}, n.input.InForce)
	if err := n.input.Newest.Table.CheckWithoutEtcd(); err != nil {
		n.input.Newest.Table, n.input.Newest.Err = nil, err
	}
}

// lead joins if need be, and takes the next step.
func (n *node) lead(ctx context.Context) {
	in := &n.input
	in.Members = []plan.Member{n.Member}
	if !n.joined || n.overtaken() {
		fault := ""
		if err := n.join(ctx); err != nil {
			if fault = err.Error(); fault != n.State().Fault {
				n.Log.Error("cannot serve", zap.Error(err))
			}
		}
		n.joined = fault == ""
		n.Update(func(s *fleet.State) { s.Fault = fault })
	}
	if n.joined {
		if n.Draining == nil {
			n.setOvertaken(false)
		}
		fleet.ParseInForce(in)
		in.Findings = n.driver.Findings(in)
		in.Findings.Epoch, _ = n.epochs()
		n.notePeers(in)
		if next := n.driver.Decide(in); next != nil {
			n.publish(ctx, next)
			n.driver.Changed.Send() // the next step may need no barrier
		}
	}
	n.survey.Store(&fleet.Survey{Plan: in.Plan, Document: in.Newest.Document, Leader: n.Member.ID, Members: in.Members})
}
