package fleet

import (
	"errors"
	"maps"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

var errPeerBusy = errors.New("another proxy on a routing file may be moving or diverting keys on these servers; " +
	"waiting for it to finish or stop. Proxies that must do that together need etcd")

// join takes up the plan that the servers remember, if they remember one. The
// beat comes first: a peer that is about to move keys either finds it, or has
// stored a summary that says so.
func (f *File) join() error {
	in := &f.input
	if in.Newest.Err != nil {
		return in.Newest.Err
	}
	asked := time.Now()
	servers := f.links.To(in.Newest.Table)
	answered, epoch := f.company.Announce(servers)
	f.missedSome = len(answered) < len(servers)
	past := leader.Recollect(stamp.Files.Recall(in.Newest.Table, answered), in.Newest)
	if past == nil {
		f.know(epoch)
		f.visited(asked, len(answered) > 0, epoch)
		return nil
	}
	if past.Busy() && !f.company.Alone() {
		return errPeerBusy
	}
	next, _, err := f.resume(*in, past, in.Newest, epoch)
	if err != nil {
		return err
	}
	if next.Routing != in.Newest.Document {
		next.Routing.Revision = in.Newest.Revision
		f.accept(f.accepted)
	}
	if !f.publish(next) {
		return errPeerBusy
	}
	f.visited(asked, len(answered) > 0, epoch)
	return nil
}

// overtaken reports whether another proxy has put a plan in force beside which this one's is unsafe.
func (f *File) overtaken() bool {
	known, seen := f.epochs()
	view := f.State().View
	if seen <= known || view == nil {
		return false
	}
	var homes []string
	for _, need := range f.member.Needs {
		homes = append(homes, need.Pool)
	}
	for _, summary := range stamp.Files.Recall(view.Table, f.answering()) {
		other := leader.Parse(summary.Routing, f.input.InForce).Table.Identify(summary.Identities)
		own := summary.Epoch == view.Plan.Epoch && summary.Routing == view.Plan.Routing
		if summary.Epoch < view.Plan.Epoch || own || summary.Foreign || other == nil {
			continue
		}
		// Either document may have asked for a swap.
		if summary.Busy() || leader.Moves(view.Table, other, homes...) && leader.Moves(other, view.Table, homes...) {
			f.log.Warn("another proxy has changed where keys are on these servers; taking that up")
			f.setOvertaken(true)
			return true
		}
	}
	f.know(seen)
	return false
}

// answering leaves out the servers that are known to fail.
func (f *File) answering() stamp.Servers {
	servers, stamped := maps.Clone(f.servers()), map[routing.Location]bool{}
	f.steward.keeper.Report(stamped)
	maps.DeleteFunc(servers, func(at routing.Location, _ stamp.Store) bool {
		took, tried := stamped[at]
		return tried && !took
	})
	return servers
}

// heedCompany tells the leader of peers, and withholds the votes that would divert
// keys where those cannot follow.
func (f *File) heedCompany(in *leader.Input) {
	alone, peer := f.company.Alone(), f.company.Peer()
	in.Findings.Peer, in.Findings.Unsure = peer, !alone
	down := len(in.Members[0].Failover.Down) > 0
	if !alone {
		in.Members[0].Failover.Down = nil
	}
	shared := ""
	if peer != "" {
		shared = leader.SharedServers(peer) + ", so none is moved or diverted; use etcd for that"
	}
	if refusing := down && shared != ""; refusing && !f.refusedFailover {
		f.log.Error("failover refused", zap.String("cause", shared))
	}
	f.refusedFailover = down && shared != ""
	if was := f.State().Shared; was != shared {
		f.update(func(s *State) { s.Shared = shared })
		if shared == "" && in.Plan != nil && in.Plan.Rejection != nil {
			f.accept(f.accepted) // the peer may have been the cause
		}
	}
}

// publish puts a plan in force once the servers have its summary, from which a
// restart would go on. It fails if that shows a peer that cannot follow the plan.
func (f *File) publish(next *plan.Plan) bool {
	before := f.State().View
	view, err := f.compile(next)
	if err != nil {
		f.log.Error("cannot follow the plan", zap.Error(err))
		return false
	}
	if view != nil && !f.announce(view, before) {
		return false
	}
	f.input.Plan = next
	f.take(next, view)
	return true
}

func (f *File) announce(view, before *plan.View) bool {
	next := view.Plan
	// A server that missed Announce may hold another proxy's summary of the first epoch.
	if next.Epoch > 1 || !f.missedSome {
		f.know(next.Epoch)
	}
	f.learn(view)
	f.steward.keep(view, true, nil)
	if before == nil || before.Plan.Epoch != next.Epoch {
		f.steward.keeper.Await()
	}
	if begins := view.Summary().Busy() && (before == nil || !before.Summary().Busy()); begins && !f.company.Alone() {
		f.know(next.Epoch + 1) // so that the next plan replaces that summary
		return false
	}
	return true
}
