package daemon

import (
	"context"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

const (
	// withdrawTimeout is how long a stopping proxy waits for the fleet to stop advertising it.
	withdrawTimeout = time.Second
	// redirectTime is how long it then sends clients to other nodes.
	redirectTime = 500 * time.Millisecond
)

// advertise tells the fleet of the listeners with cluster_mode, if they have become
// ready or ceased to be.
func (d *daemon) advertise() {
	l := d.listeners
	l.mu.Lock()
	defer l.mu.Unlock() // or a late report could undo a withdrawal
	var ready []plan.ClusterNode
	if l.notReady == nil {
		ready = l.nodes
	}
	if len(ready) != len(l.advertised) {
		l.advertised = ready
		d.node.Fleet.Report(func(m *plan.Member) { m.ClusterNodes = ready })
	}
}

// withdraw comes before clients are closed, so that the map which they then fetch no
// longer leads here.
func (d *daemon) withdraw() {
	if d.process.IsReplaced() && len(d.listeners.nodes) > 0 {
		time.Sleep(withdrawTimeout) // for the successor's report, so that the nodes keep their places
		return
	}
	advertised := func(node plan.ClusterNode) bool {
		c := d.node.View().Plan.Cluster(node.ClusterGroup)
		return c != nil && len(c.Nodes) > 1 && slices.Contains(c.Nodes, node.Address)
	}
	wasAdvertised := slices.ContainsFunc(d.listeners.nodes, advertised)
	if d.advertise(); !wasAdvertised {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), withdrawTimeout)
	defer cancel()
	for ctx.Err() == nil && slices.ContainsFunc(d.listeners.nodes, advertised) {
		wakeup.Sleep(ctx, readyPollInterval)
	}
	d.node.Proxy.SendAway()
	time.Sleep(redirectTime)
}
