package stamp

import (
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// visitsPerRecord is how often a summary is looked for again, which also keeps it from being evicted.
	visitsPerRecord = 8
	// maxWait is how long Await waits for the rest once one server has answered.
	maxWait = 250 * time.Millisecond
)

// A Keeper is the leader's work on the servers. It visits each in a goroutine of
// its own, to keep its stamp and its summary up to date.
type Keeper struct {
	Fleet Fleet
	// Interval is the pause between visits while nothing is waited for.
	Interval time.Duration
	// Entitled reports whether this proxy may serve now.
	Entitled func() bool
	// Company, if set, is told of every visit.
	Company *Company
	// Changed is called when a visit may have changed what the Keeper reports.
	Changed func()
	Log     *zap.Logger

	mu      sync.Mutex
	duty    Duty
	packed  []byte
	posts   map[routing.Location]*post
	visited chan struct{} // closed and replaced after each visit
}

// A Duty is what a Keeper is to see to.
type Duty struct {
	// View is the plan. Its tables must not be resolved.
	View    *plan.View
	Servers Servers
	// Raise brings every stamp up to the plan's epoch. It must wait until each
	// member has drained the plan, and so claims that epoch.
	Raise bool
	// Fence has the claims of vanished proxies, all of earlier epochs.
	Fence []plan.Claim
}

// A post is one server in a Keeper's care.
type post struct {
	order
	wake chan struct{}
	stop context.CancelFunc

	tried, failed, silent bool
	// done is the last order that was carried out.
	done order
	// stamp was there from since until until.
	stamp        Stamp
	since, until time.Time
}

// An order is a Duty as it concerns one server.
type order struct {
	store        Store
	tenancy      Tenancy // empty at a second address, or for a server that has left
	pools        []string
	epoch        int64
	raise, hurry bool
}

func (o order) same(other order) bool {
	return o.tenancy == other.tenancy && slices.Equal(o.pools, other.pools) && o.epoch == other.epoch && o.raise == other.raise && o.hurry == other.hurry
}

// Keep takes up a duty, until ctx ends or the next.
func (k *Keeper) Keep(ctx context.Context, duty Duty) {
	k.mu.Lock()
	defer k.mu.Unlock()
	last := k.duty
	if last.View == duty.View && last.Raise == duty.Raise && slices.EqualFunc(last.Fence, duty.Fence, plan.Claim.Equal) {
		return
	}
	if k.posts == nil {
		k.posts, k.visited = map[routing.Location]*post{}, make(chan struct{})
	}
	if k.duty = duty; last.View == nil || last.View.Plan.Epoch != duty.View.Plan.Epoch {
		k.packed = pack(duty.View.Summary())
	}
	orders := duty.orders()
	maps.DeleteFunc(k.posts, func(at routing.Location, p *post) bool {
		if _, stays := orders[at]; stays {
			return false
		}
		p.stop()
		return true
	})
	for at, o := range orders {
		p := k.posts[at]
		if p == nil {
			work, stop := context.WithCancel(ctx)
			p = &post{order: o, wake: make(chan struct{}, 1), stop: stop}
			k.posts[at] = p
			go k.attend(work, at, p)
		}
		if !p.same(o) && !p.failed || o.hurry {
			p.poke()
		}
		p.order = o
	}
}

func (p *post) poke() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

func (d Duty) orders() map[routing.Location]order {
	p, tables := d.View.Plan, []*routing.Table{d.View.Table}
	// Until it has been checked, a new server may be someone else's.
	if change := d.View.Change; change != nil && p.Reshard.Phase != plan.PhaseChecking {
		tables = append(tables, change.Old, change.New)
	}
	orders, pools, stamped := map[routing.Location]order{}, poolsAt(tables...), map[routing.ServerID]bool{}
	for _, table := range tables {
		for _, place := range table.Places() {
			at, id := place.Location(), place.ID()
			if _, listed := orders[at]; !listed {
				o := order{store: d.Servers[at], pools: pools[at], epoch: p.Epoch, raise: d.Raise}
				if !stamped[id] {
					o.tenancy, stamped[id] = Tenancy{p.Token, id, at, place.Pool.Name}, true
				}
				orders[at] = o
			}
		}
	}
	for _, claim := range d.Fence {
		for _, at := range claim.Witnesses {
			o := orders[at]
			o.store, o.epoch, o.raise, o.hurry = d.Servers[at], p.Epoch, d.Raise, d.Raise
			orders[at] = o
		}
	}
	maps.DeleteFunc(orders, func(_ routing.Location, o order) bool { return o.store == nil })
	return orders
}

func (k *Keeper) attend(ctx context.Context, at routing.Location, p *post) {
	for visits := 0; ctx.Err() == nil; visits++ {
		pause := k.Interval
		if hurry := k.visit(at, p, visits%visitsPerRecord == 0); hurry {
			pause = pollInterval
		}
		sleep(ctx, pause, p.wake)
	}
}

// visit stores the summary before the stamp, so whoever sees an epoch finds its summary.
func (k *Keeper) visit(at routing.Location, p *post, thorough bool) (hurry bool) {
	k.mu.Lock()
	o, packed, last := p.order, k.packed, p.stamp
	thorough = thorough || p.failed || p.done.epoch != o.epoch || !slices.Equal(p.done.pools, o.pools)
	k.mu.Unlock()

	asked := time.Now()
	var before, after Stamp
	err := k.record(o, packed, thorough)
	if err == nil {
		before, after, err = k.Fleet.update(o.store, o.epoch, k.Entitled, func(s *Stamp) { k.edit(s, o) })
	}
	if err == nil && after.Mark != last.Mark && !thorough {
		err = k.record(o, packed, true) // the server may have been flushed
	}

	k.mu.Lock()
	changed := !p.tried || p.failed != (err != nil) || err == nil && (after.Epoch != last.Epoch || o.hurry)
	if err != nil && !p.failed {
		k.Log.Warn("cannot stamp a server", zap.String("server", string(at)), zap.Error(err))
	}
	if p.tried, p.failed = true, err != nil; !p.failed {
		if after.Mark != last.Mark {
			p.since = time.Now()
		}
		p.done, p.stamp, p.until = o, after, asked
	}
	if hurry = o.hurry; k.Company != nil {
		if err == nil {
			changed = k.Company.note(last.Beat, before.Beat, asked) || changed
		}
		p.silent = isSilence(err)
		k.Company.Visited(asked, !p.silent, max(before.Epoch, after.Epoch))
		hurry = p.silent && !slices.ContainsFunc(slices.Collect(maps.Values(k.posts)), func(p *post) bool { return !p.silent })
	}
	close(k.visited)
	k.visited = make(chan struct{})
	k.mu.Unlock()
	if changed {
		k.Changed()
	}
	return hurry
}

// isSilence tells a server that is out of reach from one that refuses the stamp.
func isSilence(err error) bool {
	_, network := errors.AsType[net.Error](err)
	return network || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

func (k *Keeper) record(o order, packed []byte, needed bool) (err error) {
	for i := 0; needed && err == nil && i < len(o.pools); i++ {
		err = k.Fleet.record(o.store, o.pools[i], o.epoch, packed)
	}
	return err
}

func (k *Keeper) edit(s *Stamp, o order) {
	if o.raise && s.Epoch < o.epoch {
		s.setEpoch(o.epoch)
	}
	if o.tenancy != (Tenancy{}) {
		s.Tenancy = o.tenancy
	}
	if k.Company != nil {
		s.Beat = k.Company.beat(s.Beat)
	}
}

// Await returns once the servers have what the duty says, but for those that fail or are slow.
func (k *Keeper) Await() {
	patience, shortened := time.After(callTimeout), false
	for {
		k.mu.Lock()
		visited, waiting, served := k.visited, false, false
		for _, p := range k.posts {
			done := p.done.same(p.order)
			waiting, served = waiting || !done && !p.failed, served || done
		}
		k.mu.Unlock()
		if !waiting {
			return
		}
		if served && !shortened {
			patience, shortened = time.After(maxWait), true
		}
		select {
		case <-visited:
		case <-patience:
			return
		}
	}
}

// Report adds to stamped whether each server's last visit went well, and returns the latest epoch seen.
func (k *Keeper) Report(stamped map[routing.Location]bool) (epoch int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for at, p := range k.posts {
		if p.tried {
			stamped[at], epoch = !p.failed, max(epoch, p.stamp.Epoch)
		}
	}
	return epoch
}

// Fenced reports whether no proxy with a claim in the duty's Fence can still be
// confirmed. One Period must do for all the servers and all the claims, since a
// proxy that is confirmed for a moment puts its epoch back on any that is flushed.
func (k *Keeper) Fenced() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	holdsAt := func(end time.Time) bool {
		return !slices.ContainsFunc(k.duty.Fence, func(claim plan.Claim) bool {
			raised := 0
			for _, at := range claim.Witnesses {
				if p := k.posts[at]; p != nil && p.stamp.Epoch > claim.Epoch && !p.since.After(end.Add(-Period)) && !p.until.Before(end) {
					raised++
				}
			}
			return 2*raised < len(claim.Witnesses)
		})
	}
	if !k.duty.Raise {
		return false
	}
	for _, p := range k.posts {
		if p.hurry && holdsAt(p.until) {
			return true
		}
	}
	return holdsAt(time.Now()) // claims with no witnesses
}
