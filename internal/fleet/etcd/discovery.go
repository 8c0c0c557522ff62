package etcd

import (
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// refreshDocument joins the operator's text and the servers that were found. The
// result has the revision of whichever changed last. Either key may be nil.
func (d *decoder) refreshDocument(written, resolved *mvccpb.KeyValue) {
	if written == d.writtenFrom && resolved == d.resolvedFrom {
		return
	}
	d.writtenFrom, d.resolvedFrom = written, resolved
	d.Document, d.Discovered, d.WrittenAt = plan.Document{}, nil, written.GetModRevision()
	if resolved != nil {
		if record, err := plan.Decode[plan.Resolved](resolved.Value); err == nil { // else the leader writes it anew
			d.Discovered = record.Pools
		}
	}
	if written == nil {
		return
	}
	d.Document = plan.Document{Revision: written.ModRevision, Text: routing.WithDiscovered(string(written.Value), d.Discovered)}
	if d.Document.Text != routing.Written(d.Document.Text) {
		d.Document.Revision = max(written.ModRevision, resolved.ModRevision)
	}
}

// discover stores what DNS calls for, and reports whether the leader may go on to decide.
func (l *leadership) discover() (proceed bool, err error) {
	in := &l.input
	if order := in.Order; order != nil && order.Kind == plan.OrderAccept && in.Plan != nil && in.Plan.Receipt.ID != order.ID {
		in.AcceptRefusal = l.discoverer.Accept(order)
	}
	next, write := l.discoverer.Next(in, l.decoded.Discovered, time.Now())
	l.reportDiscovery(l.discoverer.Reports())
	if write {
		l.Log.Info("storing the servers found in DNS", zap.Int("pools", len(next)))
		return false, l.commit(clientv3.OpPut(l.keys.resolved, plan.Encode(&plan.Resolved{Pools: next})),
			l.watched.unchanged(l.keys.resolved), l.watched.unchanged(l.keys.routing), l.watched.unchanged(l.keys.plan))
	}
	if leader.AwaitsDiscovery(in.Newest.Table) == "" {
		return true, nil
	}
	// The fleet carries on as if there had been no edit.
	l.waiting, in.Newest = in.Newest, in.InForce
	return in.InForce.Table != nil, nil
}

// reportDiscovery tells the fleet, the metrics and the log.
func (l *leadership) reportDiscovery(reports []plan.DiscoveryReport) {
	before := l.State().Discovery
	if slices.Equal(reports, before) {
		return
	}
	for _, r := range reports {
		if r.Problem != "" && !slices.Contains(before, r) {
			l.Log.Warn("a pool does not follow DNS", zap.String("pool", r.Pool), zap.String("cause", r.Problem))
		}
	}
	l.Update(func(s *fleet.State) { s.Discovery = reports })
	l.Report(func(m *plan.Member) { m.Discovery = reports })
}
