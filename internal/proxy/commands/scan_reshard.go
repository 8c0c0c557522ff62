package commands

import (
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	heldListingRetry = 5 * time.Millisecond
	// maxMixedServer is the most keys that DBSIZE goes through to tell a server's own
	// from those that a reshard has copied to it, or has yet to purge.
	maxMixedServer = 250_000
)

func (c *Client) listAfterHold(req *protocol.Request, start func(*listing, *protocol.Request), deadline time.Duration) {
	l := &listing{c, c.View(), c.Home(), c.distinctPlaces()}
	switch why := c.obstacle(); {
	case why != "":
		l.fail("ERR " + req.Command.Name + " is refused: " + why)
	case !c.inHold(l.view):
		start(l, req)
	case c.Env().Now() < deadline:
		c.Later(heldListingRetry, func() { c.listAfterHold(req, start, deadline) })
	default:
		l.fail("ERR timed out waiting for keys to change servers")
	}
}

func (l *listing) holdsMovingCopies(at place) bool {
	r := l.view.Plan.Reshard
	if r == nil || r.Phase == plan.PhaseChecking {
		return false
	}
	node := l.view.Change.Node(routing.Place{Pool: at.pool, Server: at.index})
	return node != nil && (r.Switched() && node.Source || !r.Switched() && node.Destination)
}

// A tally ends a DBSIZE by counting the keys of such servers one by one.
type tally struct {
	*listing
	req   *protocol.Request
	total int64
	left  []int           // indexes in servers
	seen  map[uint64]bool // on the first of them, since SCAN may repeat a key
}

func (t *tally) readOn(cursor uint64) {
	switch {
	case len(t.left) == 0:
		t.succeed(redcon.AppendInt(nil, t.total))
		return
	case t.inHold(t.View()) || t.View().Plan.Routing != t.view.Plan.Routing:
		t.listAfterHold(t.req, (*listing).count, t.Env().Now()+t.Home().Timeout)
		return
	case cursor == 0:
		t.seen = map[uint64]bool{}
	}
	server := t.left[0]
	page := bulkArray("SCAN", strconv.FormatUint(cursor, 10), "COUNT", strconv.Itoa(smallServer))
	t.ask(t.servers[server:server+1], page, func(results []stage.Result) {
		next, keys := parsePage(results[0].Reply)
		for _, key := range t.shown(server, keys) {
			t.seen[xxhash.Sum64(key)] = true
		}
		if next == 0 {
			t.total, t.left = t.total+int64(len(t.seen)), t.left[1:]
		}
		t.readOn(next)
	})
}
