package file

import (
	"context"
	"errors"
	"maps"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

var errPeerBusy = errors.New("another proxy on a routing file may be moving or diverting keys on these servers; " +
	"waiting for it to finish or stop. Proxies that must do that together need etcd")

// join takes up the plan that the servers remember, if they remember one. The
// heartbeat comes first: a peer that is about to move keys either finds it, or has
// stored a summary that says so.
func (n *node) join(ctx context.Context) error {
	in := &n.input
	if in.Newest.Err != nil {
		return in.Newest.Err
	}
	asked := time.Now()
	servers := n.Links.To(in.Newest.Table)
	answered, epoch := n.peers.Announce(servers)
	n.missedSome = len(answered) < len(servers)
	past := leader.NewestPast(stamp.Files.Summaries(in.Newest.Table, answered), in.Newest)
	if past == nil {
		n.agree(epoch)
		n.visited(asked, len(answered) > 0, epoch)
		return nil
	}
	if alone, _ := n.peers.Alone(); past.Busy() && !alone {
		return errPeerBusy
	}
	next, _, err := n.Resume(*in, past, in.Newest, epoch)
	if err != nil {
		return err
	}
	if next.Routing != in.Newest.Document {
		next.Routing.Revision = in.Newest.Revision
		n.accept(n.accepted)
	}
	if !n.publish(ctx, next) {
		return errPeerBusy
	}
	n.visited(asked, len(answered) > 0, epoch)
	return nil
}

// overtaken reports whether another proxy has put a plan in force beside which this one's is unsafe.
func (n *node) overtaken() bool {
	known, seen := n.epochs()
	view := n.State().View
	if seen <= known || view == nil {
		return false
	}
	var homes []string
	for _, need := range n.Member.Needs {
		homes = append(homes, need.Pool)
	}
	for _, summary := range stamp.Files.Summaries(view.Table, n.answering()) {
		other := leader.Parse(summary.Routing, n.input.InForce).Table.Identify(summary.Identities)
		own := summary.Epoch == view.Plan.Epoch && summary.Routing == view.Plan.Routing
		if summary.Epoch < view.Plan.Epoch || own || summary.Foreign || other == nil {
			continue
		}
		// A later plan has ended whatever outage or move this one still has. Of two
		// documents, either may have asked for a swap.
		superseded := n.busy && summary.Epoch > view.Plan.Epoch
		renamed := len(diff.Renamings(view.Table, other)) > 0 || diff.ChangesCounters(view.Table, other)
		if summary.Busy() || superseded || renamed || leader.Moves(view.Table, other, homes...) && leader.Moves(other, view.Table, homes...) {
			n.Log.Warn("another proxy has changed where keys are on these servers; taking that up")
			n.setOvertaken(true)
			return true
		}
	}
	n.agree(seen)
	return false
}

// answering leaves out the servers that are known to fail.
func (n *node) answering() stamp.Servers {
	servers, stamped := maps.Clone(n.Servers()), map[routing.Location]bool{}
	n.driver.Stamper.Report(stamped)
	maps.DeleteFunc(servers, func(at routing.Location, _ stamp.Store) bool {
		took, tried := stamped[at]
		return tried && !took
	})
	return servers
}

// notePeers tells the leader of peers, and the operator of what they prevent.
func (n *node) notePeers(in *leader.Input) {
	alone, peer := n.peers.Alone()
	in.Findings.Peer, in.Findings.Unsure = peer, !alone
	shared := ""
	if peer != "" {
		shared = leader.SharedServers(peer) + ", so none is moved or diverted; use etcd for that"
	}
	refusing := len(n.Member.Failover.Down) > 0 && shared != ""
	if refusing && !n.refusedFailover {
		n.Log.Error("failover refused", zap.String("cause", shared))
	}
	n.refusedFailover = refusing
	if was := n.State().Shared; was != shared {
		n.Update(func(s *fleet.State) { s.Shared = shared })
		if shared == "" && in.Plan != nil && in.Plan.Rejection != nil {
			n.accept(n.accepted) // the peer may have been the cause
		}
	}
}

// publish puts a plan in force once the servers have its summary, from which a
// restart would go on. It fails if that shows a peer that cannot follow the plan.
func (n *node) publish(ctx context.Context, next *plan.Plan) bool {
	view, err := n.Compile(next)
	if err != nil {
		n.Log.Error("cannot follow the plan", zap.Error(err))
		return false
	}
	if view != nil {
		n.storeSummary(ctx, view)
		// Only the first busy plan can race with a peer's join. A later peer finds a busy
		// summary, and either waits or, if this proxy is silent, overtakes it.
		busy := view.Summary().Busy()
		if alone, _ := n.peers.Alone(); busy && !n.busy && !alone {
			n.agree(next.Epoch + 1) // so that the next plan replaces that summary
			return false
		}
		n.busy = busy
	}
	n.input.Plan = next
	n.Adopt(next, view)
	return true
}

func (n *node) storeSummary(ctx context.Context, view *plan.View) {
	// A server that missed Announce may hold another proxy's summary of the first epoch.
	if view.Plan.Epoch > 1 || !n.missedSome {
		n.agree(view.Plan.Epoch)
	}
	n.Learn(view)
	n.driver.Stamper.SetGoal(ctx, stamp.Goal{View: view, Servers: n.Servers(), Raise: true})
	if before := n.State().View; before == nil || before.Plan.Epoch != view.Plan.Epoch {
		n.driver.Stamper.Await()
	}
}
