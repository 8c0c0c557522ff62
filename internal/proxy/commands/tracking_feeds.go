package commands

import (
	"hash/maphash"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const invalidationHead = ">2\r\n$10\r\ninvalidate\r\n"

var (
	invalidateAll   = []byte(invalidationHead + "_\r\n")
	errTrackingOver = &pool.Error{Failure: pool.Unavailable, Message: "tracking has ended; the request was not sent"}
)

// A tracker has the servers track one client's reads. A server tracks by
// connection, so those reads go on feeds, each opened when it is first needed.
//
// An invalidation joins the client's queue behind every request begun so far,
// so it cannot pass the reply that it concerns.
type tracker struct {
	trackingOptions
	client    *Client
	view      *plan.View // the last that it followed
	placement uint64     // its digest

	feeds    map[pool.Target]*trackedFeed
	inFlight int  // ops on their way to feeds
	outdated bool // some feeds may lead to servers that have left the table
	cached   bool // the client may have cached something since the last flush
	stopped  bool
	redial   redial

	plainKeys keyFilter // of the requests that may be in flight on shared connections
}

type trackedFeed struct {
	*feed
	refusal *pool.Error // why the server would not track
}

func newTracker(c *Client, options trackingOptions) *tracker {
	return &tracker{trackingOptions: options, client: c, view: c.View(), placement: c.placementDigest(), feeds: map[pool.Target]*trackedFeed{}}
}

// via sends an op to its owner's feed, after a step of its command's own.
func (t *tracker) via(own Via) Via {
	view := t.client.View()
	return func(op *stage.Op, next stage.Handler, done stage.Done) {
		tracked, command := *op, *op.Command
		// No copy may answer: it is dropped only after the owner has told the
		// client, who could read it in between and keep it for good.
		command.Traits &^= protocol.Repeatable
		tracked.Command = &command

		var used *trackedFeed
		if view.Plan.Outage(op.Pool.Name, op.Pool.Servers[op.Owner].Name) != nil {
			t.invalidate(t.client, op.Keys) // a stand-in knows them by other names
		} else {
			tracked.Client.Private = func(table *routing.Pool, index int) (backend *pool.Backend, err *pool.Error) {
				if used, err = t.feedTo(place{table, index}, func(*pool.Error) {}); err != nil {
					return nil, err
				}
				used.Timeout = table.Timeout
				return used.Backend, nil
			}
		}
		t.inFlight++
		heard := func(result stage.Result) {
			if used != nil && used.refusal != nil {
				result = stage.Result{Err: used.refusal}
			}
			done(result)
			t.inFlight--
			t.closeOutdated()
		}
		if own != nil {
			own(&tracked, next, heard)
		} else {
			next.Handle(&tracked, heard)
		}
	}
}

// feedTo returns the feed from a server. If that is a new one, opened hears later
// whether the server tracks it.
func (t *tracker) feedTo(at place, opened func(*pool.Error)) (*trackedFeed, *pool.Error) {
	if t.stopped {
		return nil, errTrackingOver
	}
	target := pool.TargetOf(at.pool, at.index)
	if f := t.feeds[target]; f != nil {
		return f, nil
	}
	f, confirmed := &trackedFeed{}, false
	lost := func() {
		if t.feeds[target] != f {
			return
		}
		delete(t.feeds, target)
		f.Close()
		if confirmed {
			t.flush()
		}
		if t.broadcast {
			t.redial.schedule(t.client, t.relisten)
		}
	}
	var err *pool.Error
	if f.feed, err = t.client.openFeed(at, t.pushed, lost); err != nil {
		return nil, err
	}
	t.feeds[target] = f
	t.outdated = t.outdated || !t.client.inForce(at)
	runErrand(f.Backend, t.request(), func(result stage.Result) {
		err := failureOf(result, "CLIENT TRACKING")
		if result.Failed {
			f.refusal = err
		}
		if confirmed = err == nil; !confirmed {
			lost()
		}
		opened(err)
	})
	return f, nil
}

// request leaves out OPTIN and OPTOUT, which the choice of connection settles.
func (t *tracker) request() []byte {
	words := []string{"CLIENT", "TRACKING", "ON"}
	if t.noLoop {
		words = append(words, "NOLOOP")
	}
	if t.broadcast {
		words = append(words, "BCAST")
	}
	if t.broadcast && t.prefixes[0] != "" {
		for _, prefix := range t.prefixes {
			words = append(words, "PREFIX", prefix)
		}
	}
	return redcon.AppendAny(nil, words)
}

// broadcasters are the servers that must be heard whether or not the client reads.
func (t *tracker) broadcasters() []place {
	if !t.broadcast {
		return nil
	}
	return t.client.serversInService()
}

// listen opens a new tracker's first feeds.
func (t *tracker) listen(done stage.Done) {
	outcome := stage.Result{Reply: replyOK}
	steps := newCountdown(func() { done(outcome) })
	opened := func(err *pool.Error) {
		if err != nil {
			outcome = stage.Result{Err: err}
		}
		steps.end()
	}
	for _, at := range t.broadcasters() {
		steps.add()
		if _, err := t.feedTo(at, opened); err != nil {
			opened(err)
		}
	}
	steps.end()
}

// relisten opens the feeds that are missing, and owns up to what they missed.
func (t *tracker) relisten() {
	opened := func(err *pool.Error) {
		if err == nil {
			t.redial.succeeded()
			t.flush()
		}
	}
	for _, at := range t.broadcasters() {
		if t.feeds[pool.TargetOf(at.pool, at.index)] != nil {
			continue
		}
		if t.client.worthDialing(at) {
			if _, err := t.feedTo(at, opened); err == nil {
				continue
			}
		}
		t.redial.schedule(t.client, t.relisten)
	}
}

func (t *tracker) pushed(message []byte) {
	c := t.client
	parts := elementsOf(message)
	if len(parts) != 2 || string(scalarOf(parts[0])) != "invalidate" {
		return
	}
	keys := scalarsOf(parts[1])
	if len(keys) == 0 {
		t.push(invalidateAll)
		return
	}
	t.invalidate(c, keys)
}

func (t *tracker) invalidate(c *Client, keys [][]byte) {
	keys = slices.DeleteFunc(slices.Clone(keys), func(key []byte) bool { return !c.maySee(key) })
	if len(keys) > 0 {
		t.push(append([]byte(invalidationHead), bulkArray(keys...)...))
	}
}

func (t *tracker) push(message []byte) {
	if !t.stopped && t.client.Client().RESP3 {
		t.client.Push(message)
	}
}

// flush tells the client that it may have missed invalidations.
func (t *tracker) flush() {
	if t.cached || t.broadcast {
		t.cached = false
		t.push(invalidateAll)
	}
}

// replan flushes if some key may now change where no feed would hear of it.
func (t *tracker) replan() {
	before, view := t.view, t.client.View()
	placement := t.placement
	if view.Table != before.Table {
		placement = t.client.placementDigest()
	}
	moved := placement != t.placement
	t.view, t.placement = view, placement
	// Other proxies may leave the hold before this one hears that it is over.
	holdBegins := t.client.inHold(view) && !t.client.inHold(before)
	if moved || holdBegins || t.client.outagesChangedSince(before) {
		t.outdated = t.outdated || moved
		t.flush()
		t.closeOutdated()
		t.relisten()
	}
}

func (c *Client) inHold(view *plan.View) bool {
	r := view.Plan.Reshard
	return r != nil && r.Phase == plan.PhaseHold && slices.ContainsFunc(c.Home().Reach(), view.Change.MovesIn)
}

func (c *Client) outagesChangedSince(before *plan.View) bool {
	return slices.ContainsFunc(c.Home().Reach(), func(table *routing.Pool) bool {
		return !slices.Equal(outagesIn(before, table), outagesIn(c.View(), table))
	})
}

func outagesIn(view *plan.View, table *routing.Pool) (ids []string) {
	for _, outage := range view.Plan.OutagesByName() {
		if outage.Pool == table.Name {
			ids = append(ids, outage.ID)
		}
	}
	return ids
}

func (t *tracker) closeOutdated() {
	if !t.outdated || t.inFlight > 0 {
		return
	}
	t.outdated = false
	current := map[pool.Target]bool{}
	for _, at := range t.client.places() {
		current[pool.TargetOf(at.pool, at.index)] = true
	}
	t.closeAllBut(current)
}

func (t *tracker) closeAllBut(kept map[pool.Target]bool) {
	for target, f := range t.feeds {
		if !kept[target] {
			delete(t.feeds, target)
			f.Close()
		}
	}
}

func (t *tracker) stop() {
	t.stopped = true
	t.redial.stop()
	t.closeAllBut(nil)
}

// keyFilter holds the keys added since the session was last seen idle, and by
// chance some others.
type keyFilter [64]uint64

var keyFilterSeed = maphash.MakeSeed()

func (f *keyFilter) bit(key []byte) (word *uint64, mask uint64) {
	hash := maphash.Bytes(keyFilterSeed, key)
	return &f[hash/64%uint64(len(f))], 1 << (hash % 64)
}

func (f *keyFilter) add(c *Client, keys [][]byte) {
	f.forgetIfIdle(c)
	for _, key := range keys {
		word, mask := f.bit(key)
		*word |= mask
	}
}

func (f *keyFilter) mayHold(c *Client, keys [][]byte) bool {
	f.forgetIfIdle(c)
	return slices.ContainsFunc(keys, func(key []byte) bool {
		word, mask := f.bit(key)
		return *word&mask != 0
	})
}

func (f *keyFilter) forgetIfIdle(c *Client) {
	if c.Idle() {
		clear(f[:])
	}
}
