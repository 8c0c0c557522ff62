// Package discovery takes pools' servers from DNS, for the leader. It only says
// what the record of them should be. That record and the operator's text make up
// the newest routing document, so a change is an edit like any other.
package discovery

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// A change that the fleet rejected is tried again after a pause that doubles.
	firstRetry = 5 * time.Second
	lastRetry  = 5 * time.Minute
	// maxProblem bounds a report's text, in characters.
	maxProblem = 600
)

// A Discoverer serves one spell as leader. One goroutine uses it.
type Discoverer struct {
	ctx     context.Context
	changed wakeup.Signal
	watches map[string]*watch
	reports []plan.DiscoveryReport

	rejected plan.Source
	retryAt  time.Time
	pause    time.Duration
	// faults has the outcome for the documents last tried, which take long to compile.
	faults map[uint64]error
}

// New returns a Discoverer that sends changed after each look-up, until ctx ends.
func New(ctx context.Context, changed wakeup.Signal) *Discoverer {
	return &Discoverer{ctx: ctx, changed: changed, watches: map[string]*watch{}, faults: map[uint64]error{}}
}

// Reports has one for each pool, as of the last call to Next.
func (d *Discoverer) Reports() []plan.DiscoveryReport { return d.reports }

// Accept lets through the answer that an order names.
func (d *Discoverer) Accept(order *plan.Order) error {
	w := d.watches[order.Pool]
	held := func(r plan.DiscoveryReport) bool { return r.Pool == order.Pool && r.Held == order.Answer }
	if w == nil || order.Answer == "" || w.accepted != order.Answer && !slices.ContainsFunc(d.reports, held) {
		return fmt.Errorf("that answer for pool %.64q no longer waits; see cacheproxy status", order.Pool)
	}
	w.accepted = order.Answer
	return nil
}

// Next returns the record that should replace the stored one, if write is set.
func (d *Discoverer) Next(in *leader.Input, stored routing.Discovered, now time.Time) (next routing.Discovered, write bool) {
	pools := in.Newest.Table.DiscoveryPools()
	// A new record makes a new document, which would put a rejected edit up again.
	rejected := in.Plan != nil && in.Plan.Rejection != nil && in.Plan.Handled(in.Newest.Document)
	paused := in.InForce.Table != nil && (in.Newest.Table == nil || rejected && routing.Written(in.Newest.Text) != routing.Written(in.InForce.Text))
	if in.Newest.Table == nil {
		pools = in.InForce.Table.DiscoveryPools()
	}
	d.follow(pools)
	d.reports = make([]plan.DiscoveryReport, len(pools))

	kept, wanted := keep(in, stored), routing.Discovered{}
	for i, pool := range pools {
		d.reports[i].Pool = pool.Name
		if paused {
			d.complain(pool.Name, "DNS is not followed while the stored document is rejected")
		} else if servers := d.choose(&d.reports[i], poolOf(in.InForce.Table, pool.Name), kept[pool.Name]); servers != nil {
			wanted[pool.Name] = servers
		}
	}
	// An answer is judged against the servers that will be in force when its turn comes.
	if paused || in.Newest.Table == nil || in.Plan != nil && in.Plan.Reshard != nil {
		return nil, false
	}
	next = d.merge(in.Newest.Text, kept, wanted)
	retry := d.retryDue(in, rejected && len(pools) > 0 && in.InForce.Table != nil && in.Newest.Text != in.InForce.Text, now)
	return next, retry || !maps.EqualFunc(next, stored, slices.Equal)
}

func poolOf(table *routing.Table, name string) *routing.Pool {
	if table == nil {
		return nil
	}
	return table.Pool(name)
}

// follow starts and stops watches.
func (d *Discoverer) follow(pools []*routing.Pool) {
	for name, w := range d.watches {
		if !slices.ContainsFunc(pools, func(p *routing.Pool) bool { return p.Name == name && *p.Discovery == w.source }) {
			w.stop()
			delete(d.watches, name)
		}
	}
	for _, pool := range pools {
		if d.watches[pool.Name] == nil {
			d.watches[pool.Name] = startWatch(d.ctx, *pool.Discovery, d.changed)
		}
	}
}

// keep returns the record without the pools that no longer use discovery, whose
// servers must not come back later. What etcd has lost is taken from the table in force.
func keep(in *leader.Input, stored routing.Discovered) routing.Discovered {
	kept := routing.Discovered{}
	for _, pool := range in.InForce.Table.DiscoveryPools() {
		kept[pool.Name] = serversOf(pool)
	}
	for _, pool := range slices.Concat(in.InForce.Table.DiscoveryPools(), in.Newest.Table.DiscoveryPools()) {
		if servers := stored[pool.Name]; len(servers) > 0 {
			kept[pool.Name] = servers
		}
	}
	return kept
}

// choose returns the servers that a pool should have, or nil if the stored ones stand.
func (d *Discoverer) choose(report *plan.DiscoveryReport, inForce *routing.Pool, stored []routing.Found) []routing.Found {
	w, current := d.watches[report.Pool], serversOf(inForce)
	if current == nil {
		current = stored
	}
	r := w.latest.Load()
	if err := r.problem(); err != nil {
		d.complain(report.Pool, err.Error())
		return nil
	}
	// A pool with no servers has nothing to lose by the first answer.
	if r.answer == nil || !r.steady() && current != nil {
		return nil
	}
	servers, dropped := arrange(current, r.answer.named(current))
	if slices.Equal(servers, stored) {
		w.accepted = ""
		return nil
	}
	if id := fmt.Sprintf("%016x", xxhash.Sum64(fmt.Append(nil, servers))); 2*len(dropped) > len(current) && inForce != nil && w.accepted != id {
		report.Held = id
		d.complain(report.Pool, fmt.Sprintf("DNS lists %d servers and drops %d of the %d in use, so nothing moves until you run cacheproxy accept; it drops %s",
			len(servers), len(dropped), len(current), strings.Join(dropped, ", ")))
		return nil
	}
	return servers
}

// merge adds the wanted lists that make a valid document. It tries them together
// first, since an address may have passed from one pool to another.
func (d *Discoverer) merge(document string, kept, wanted routing.Discovered) routing.Discovered {
	all := maps.Clone(kept)
	if maps.Copy(all, wanted); len(wanted) == 0 || d.fault(document, all) == nil {
		return all
	}
	for _, pool := range slices.Sorted(maps.Keys(wanted)) {
		one := maps.Clone(kept)
		one[pool] = wanted[pool]
		if err := d.fault(document, one); err != nil {
			d.complain(pool, "the answer from DNS does not fit the document: "+err.Error())
		} else {
			kept = one
		}
	}
	return kept
}

func (d *Discoverer) fault(document string, found routing.Discovered) error {
	key := xxhash.Sum64(fmt.Append(nil, document, found))
	err, known := d.faults[key]
	if !known {
		if len(d.faults) > 2*len(d.watches) {
			clear(d.faults)
		}
		err = leader.Parse(plan.Document{Revision: 1, Text: routing.WithDiscovered(document, found)}).Err
		d.faults[key] = err
	}
	return err
}

// retryDue reports whether to store a rejected record again. A new server is often
// listed before it answers, and nobody is there to apply the change a second time.
func (d *Discoverer) retryDue(in *leader.Input, rejected bool, now time.Time) bool {
	if !rejected {
		if in.InForce.Document == in.Newest.Document {
			d.pause = 0
		}
		return false
	}
	if source := in.Plan.Rejection.Source; source != d.rejected {
		d.pause = min(max(2*d.pause, firstRetry), lastRetry)
		d.rejected, d.retryAt = source, now.Add(d.pause)
	}
	return !now.Before(d.retryAt)
}

func (d *Discoverer) complain(pool, problem string) {
	i := slices.IndexFunc(d.reports, func(r plan.DiscoveryReport) bool { return r.Pool == pool })
	d.reports[i].Problem = fmt.Sprintf("%.*s", maxProblem, problem)
}
