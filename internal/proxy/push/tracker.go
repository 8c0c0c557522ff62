package push

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	invalidationHead = ">2\r\n$10\r\ninvalidate\r\n"

	// These pace the attempts to get lost feeds back.
	minRedial = 10 * time.Millisecond
	maxRedial = 250 * time.Millisecond
)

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
	*Conn
	trackingOptions
	followed  command.Routes // the last plan that it followed
	placement uint64         // its digest

	feeds    map[pool.Target]*trackedFeed
	inFlight int  // ops on their way to feeds
	outdated bool // some feeds may lead to servers that have left the table
	cached   bool // the client may have cached something since the last flush
	stopped  bool

	redialDelay  time.Duration
	cancelRedial func() // nil unless an attempt is due

	namespaced namespacedKeys
	plainKeys  keyFilter // of the requests on shared connections since the session was last idle
}

type trackedFeed struct {
	*pool.Backend
	refusal *pool.Error // why the server would not track
}

func newTracker(c *Conn, options trackingOptions) *tracker {
	routes := c.Routes()
	return &tracker{Conn: c, trackingOptions: options, followed: routes, placement: routes.Digest(), feeds: map[pool.Target]*trackedFeed{}}
}

// via sends an op to its owner's feed, after a step of its command's own.
func (t *tracker) via(own command.Via) command.Via {
	routes := t.Routes()
	return func(op *stage.Op, next stage.Handler, done stage.Done) {
		tracked, uncopied := *op, *op.Command
		// No copy may answer: it is dropped only after the owner has told the
		// client, who could read it in between and keep it for good.
		uncopied.Traits &^= protocol.Repeatable
		tracked.Command = &uncopied

		t.noteNamespaced(routes, op.Command, op.Keys)
		var used *trackedFeed
		if routes.OutOfService(routing.Place{Pool: op.Pool, Server: op.Owner}) {
			t.invalidate(op.Keys) // a stand-in knows them by other names
		} else {
			tracked.Client.Tracked = true
			tracked.Client.Private = func(table *routing.Pool, index int) (backend *pool.Backend, err *pool.Error) {
				if used, err = t.feedTo(routing.Place{Pool: table, Server: index}, func(stage.Result) {}); err != nil {
					return nil, err
				}
				used.Timeout = table.Timeout
				return used.Backend, nil
			}
		}
		t.inFlight++
		own.Handle(&tracked, next, func(result stage.Result) {
			if used != nil && used.refusal != nil {
				result = stage.Result{Err: used.refusal}
			}
			done(result)
			t.inFlight--
			t.closeOutdated()
		})
	}
}

// feedTo returns the feed from a server. If that is a new one, opened hears later
// whether the server tracks it.
func (t *tracker) feedTo(at routing.Place, opened stage.Done) (*trackedFeed, *pool.Error) {
	if t.stopped {
		return nil, errTrackingOver
	}
	target := pool.TargetAt(at)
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
			t.redial()
		}
	}
	var err *pool.Error
	if f.Backend, err = t.openFeed(at, t.pushed, lost); err != nil {
		return nil, err
	}
	t.feeds[target] = f
	t.outdated = t.outdated || !t.Routes().InForce(at.Pool)
	command.Send(f.Backend, t.request(t.Routes().Home), func(result stage.Result) {
		err := command.FailureOf(result, "CLIENT TRACKING")
		if result.Failed {
			f.refusal = err
		}
		if confirmed = err == nil; !confirmed {
			lost()
		}
		opened(stage.Result{Err: err})
	})
	return f, nil
}

// broadcasters are the servers that must be heard whether or not the client reads.
func (t *tracker) broadcasters() []routing.Place {
	if !t.broadcast {
		return nil
	}
	return t.Routes().InService()
}

// listen opens a new tracker's first feeds.
func (t *tracker) listen(task *command.Task) stage.Result {
	servers := t.broadcasters()
	if _, failure := command.Values(task.All(len(servers), func(i int, opened stage.Done) {
		if _, err := t.feedTo(servers[i], opened); err != nil {
			opened(stage.Result{Err: err})
		}
	})); failure != nil {
		return *failure
	}
	return command.OK
}

// relisten opens the feeds that are missing, and owns up to what they missed.
func (t *tracker) relisten() {
	opened := func(result stage.Result) {
		if result.Err == nil {
			t.redialDelay = 0
			t.flush()
		}
	}
	routes := t.Routes()
	for _, at := range t.broadcasters() {
		if t.feeds[pool.TargetAt(at)] != nil {
			continue
		}
		// A server that is down is spared an attempt from each of its listeners: the
		// shared connection is already trying.
		if !routes.InForce(at.Pool) || routes.Server(at).Available() {
			if _, err := t.feedTo(at, opened); err == nil {
				continue
			}
		}
		t.redial()
	}
}

func (t *tracker) redial() {
	if t.cancelRedial != nil {
		return
	}
	t.redialDelay = min(max(2*t.redialDelay, minRedial), maxRedial)
	t.cancelRedial = t.Later(t.redialDelay/2+rand.N(t.redialDelay/2), func() {
		t.cancelRedial = nil
		t.relisten()
	})
}

func (t *tracker) pushed(message []byte) {
	parts := resp.Value(message).Items()
	if len(parts) != 2 || string(parts[0].Bytes()) != "invalidate" {
		return
	}
	if keys := parts[1].Words(); len(keys) > 0 {
		t.invalidate(t.clientNames(keys))
	} else {
		t.push(invalidateAll)
	}
}

func (t *tracker) invalidate(keys [][]byte) {
	keys = slices.DeleteFunc(slices.Clone(keys), func(key []byte) bool { return !t.MaySee(key) })
	if len(keys) > 0 {
		t.push(resp.AppendCommand([]byte(invalidationHead), keys...))
	}
}

func (t *tracker) push(message []byte) {
	if !t.stopped && t.Client().RESP3 {
		t.Push(message)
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
	before, routes, placement := t.followed, t.Routes(), t.placement
	if routes.Table != before.Table {
		placement = routes.Digest()
	}
	moved := placement != t.placement
	if moved && !slices.Equal(versionPrefixes(before.Home, t.prefixes), versionPrefixes(routes.Home, t.prefixes)) {
		t.Disconnect("the namespace of a prefix that it tracks has changed")
	}
	t.followed, t.placement = routes, placement
	// Other proxies may leave the hold before this one hears that it is over.
	holdBegins := routes.InHold() && !before.InHold()
	if moved || holdBegins || routes.OutagesChangedSince(before.View) {
		t.outdated = t.outdated || moved
		t.flush()
		t.closeOutdated()
		t.relisten()
	}
}

func (t *tracker) closeOutdated() {
	if !t.outdated || t.inFlight > 0 {
		return
	}
	t.outdated = false
	current := map[pool.Target]bool{}
	for _, at := range t.Routes().Places() {
		current[pool.TargetAt(at)] = true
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
	if t.stopped = true; t.cancelRedial != nil {
		t.cancelRedial()
	}
	t.closeAllBut(nil)
}
