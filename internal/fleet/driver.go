package fleet

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// reinspectPause spaces out inspections that no edit calls for.
const reinspectPause = 30 * time.Second

// A Driver runs the leader's logic for a node that leads. It does the work on the
// servers, which that logic cannot, and tells it what they show. One goroutine
// uses it, and decides again whenever Changed is sent.
type Driver struct {
	Stamper *stamp.Stamper
	Changed wakeup.Signal

	follower *Follower
	ctx      context.Context
	// stamped says of each server that was tried whether it takes a stamp.
	stamped map[routing.Location]bool
	// edit is the last that was seen, and addsServers whether it has a new address.
	edit        edit
	addsServers bool

	inspection Task[edit, *plan.Inspection]
	retriedAt  time.Time
}

// An edit is the document in force and the newest.
type edit struct{ from, to plan.Document }

// NewDriver returns a driver that visits each server at an interval, until ctx ends.
func (f *Follower) NewDriver(ctx context.Context, interval time.Duration) *Driver {
	d := &Driver{Changed: wakeup.New(), follower: f, ctx: ctx, stamped: map[routing.Location]bool{}}
	d.Stamper = &stamp.Stamper{Fleet: f.Stamps, Interval: interval, MayServe: f.MayServe, Changed: d.Changed, Log: f.Log}
	return d
}

// ParseInForce brings in.InForce up to date with in.Plan.
func ParseInForce(in *leader.Input) {
	if in.Plan != nil {
		in.InForce = leader.Parse(in.Plan.Routing, in.InForce, in.Newest)
	} else {
		in.InForce = leader.Parsed{}
	}
}

// Decide returns the plan to publish, or nil if the published one stands.
func (d *Driver) Decide(in *leader.Input) *plan.Plan {
	in.Steps, in.Now, in.Nonce, in.Topology = d.follower.steps, time.Now(), Nonce(), d.follower.Path.Topology()
	d.follower.built.Store(&plan.View{Plan: &plan.Plan{Routing: in.Newest.Document}, Table: in.Newest.Table})
	return leader.Next(in)
}

// Deadline fires when the leader has to act though nothing has happened, and otherwise never.
func Deadline(in *leader.Input) <-chan time.Time {
	if wait := in.Wait(); wait > 0 {
		return time.After(wait)
	}
	return nil
}

// Resume returns the plan that leads from what the servers remember to a document,
// and those servers. It blocks, and may run beside a Driver.
func (f *Follower) Resume(in leader.Input, past *leader.Past, wanted leader.Parsed, epoch int64) (*plan.Plan, stamp.Servers, error) {
	servers := f.Links.To(wanted.Table)
	remembered := f.Links.To(past.Table)
	for _, place := range past.Table.DeclaredPlaces() {
		if !wanted.Table.Admits(place) {
			delete(remembered, place.Location())
		}
	}
	maps.Copy(remembered, servers)
	inspection := f.Stamps.Inspect(past.Token, past.Table, wanted.Table, remembered)
	in.Steps, in.Now, in.Nonce = f.steps, time.Now(), Nonce()
	in.Findings = &leader.Findings{Epoch: epoch, Stamped: inspection.Writable, Inspection: inspection}
	next, err := leader.Resume(&in, past, wanted)
	if err == nil && next.Routing != wanted.Document {
		f.Log.Warn("the servers were last used with another routing document; going on from that, so that the keys move")
	}
	return next, remembered, err
}

// Findings returns what the servers have shown so far. It never waits for them.
func (d *Driver) Findings(in *leader.Input) *leader.Findings {
	found := &leader.Findings{Fleet: string(d.follower.Stamps), Epoch: d.Stamper.Report(d.stamped), Stamped: d.stamped}
	if in.Plan == nil || in.Plan.Reshard == nil {
		found.Inspection = d.inspect(in)
	}
	return found
}

// inspect says which store each address leads to, or returns nil while that is being
// found out. It asks at first, for an edit with a new address, and when a server that
// it missed has come back.
func (d *Driver) inspect(in *leader.Input) *plan.Inspection {
	inForce, next, token := in.InForce.Table, in.Newest.Table, ""
	if in.Plan != nil {
		inForce, token = inForce.Identify(in.Plan.Identities), in.Plan.Token
	}
	if next == nil || in.Plan != nil && in.Plan.Handled(in.Newest.Document) && inForce != nil {
		next = inForce
	}
	if current := (edit{in.InForce.Document, in.Newest.Document}); current != d.edit {
		d.edit, d.addsServers = current, addsLocations(inForce, next)
	}
	if next == nil {
		return nil
	}
	key, last := d.inspection.Key, d.inspection.Result
	if d.addsServers || key == (edit{}) {
		key = d.edit
	}
	if last != nil && time.Since(d.retriedAt) > reinspectPause && d.revivedSince(last) {
		d.inspection.Discard()
		d.retriedAt = time.Now()
	}
	done := d.inspection.Poll(d.ctx, key, d.Changed, func(context.Context) *plan.Inspection {
		return d.follower.Stamps.Inspect(token, inForce, next, d.follower.Links.To(inForce, next))
	})
	switch {
	case done && d.inspection.Result != last:
		clear(d.stamped)
		maps.Copy(d.stamped, d.inspection.Result.Writable)
		d.Stamper.Report(d.stamped)
	case !done && !d.addsServers:
		return &plan.Inspection{} // an edit with no new address need not wait
	}
	return d.inspection.Result
}

// revivedSince reports whether a server that an inspection missed has answered since.
func (d *Driver) revivedSince(inspection *plan.Inspection) bool {
	for at, writable := range inspection.Writable {
		if !writable && d.stamped[at] {
			return true
		}
	}
	return false
}

func addsLocations(inForce, next *routing.Table) bool {
	known := map[routing.Location]bool{}
	for _, place := range inForce.DeclaredPlaces() {
		known[place.Location()] = true
	}
	return slices.ContainsFunc(next.DeclaredPlaces(), func(place routing.Place) bool { return !known[place.Location()] })
}

// A Task is slow work in the background, whose result holds for one key. The
// zero Task has not started.
type Task[Key comparable, Result any] struct {
	Key    Key
	Result Result
	// DoneAt is when Poll first gave the result. Until then both are zero.
	DoneAt time.Time

	stop     context.CancelFunc
	finished chan Result
}

// Poll reports whether Result is there for key. If not, it sees to it that the
// work is under way, and wake is sent when that ends.
func (t *Task[Key, Result]) Poll(ctx context.Context, key Key, wake wakeup.Signal, work func(context.Context) Result) (done bool) {
	if t.stop == nil || key != t.Key {
		t.Discard()
		finished := make(chan Result, 1)
		t.Key, t.finished = key, finished
		ctx, t.stop = context.WithCancel(ctx)
		go func() {
			finished <- work(ctx)
			wake.Send()
		}()
	}
	select {
	case t.Result = <-t.finished:
		t.DoneAt = time.Now()
	default:
	}
	return !t.DoneAt.IsZero()
}

// Discard has the next Poll start again, even for the same key.
func (t *Task[Key, Result]) Discard() {
	if t.stop != nil {
		t.stop()
	}
	*t = Task[Key, Result]{Key: t.Key}
}
