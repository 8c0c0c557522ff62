package commands

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// A cursor is (the server's cursor × servers + the server) × cursorTags + a tag
	// of where keys live. That stays exact in a JavaScript number up to eight
	// billion hash buckets in a pool.
	cursorTags = 1 << 20

	// smallServer is the most keys on a server that DBSIZE looks at one by one.
	smallServer = 2000
)

// firstPage lists all of a small server.
var firstPage = bulkArray("SCAN", "0", "COUNT", strconv.Itoa(2*smallServer))

// A listing is one command that reads key names, under the plan that it began with.
type listing struct {
	*Client
	view    *plan.View
	home    *routing.Pool
	servers []place
}

func (c *Client) listKeys(req *protocol.Request, start func(*listing, *protocol.Request)) Outcome {
	if why := c.obstacle(); why != "" {
		return c.refusePoolCommand(req, protocol.ServerError, why)
	}
	kept := &protocol.Request{Command: req.Command, Args: cloneWords(req.Args), Wire: slices.Clone(req.Wire)}
	return c.alone(func() { c.listAfterHold(kept, start, c.Env().Now()+c.Home().Timeout) })
}

// shown keeps those of a server's keys that the client could read there.
func (l *listing) shown(server int, keys [][]byte) [][]byte {
	here := l.servers[server]
	return slices.DeleteFunc(keys, func(key []byte) bool {
		return protocol.IsReserved(key) || !l.access.mayTouch(key) || !holds(l.home.Route(key), key, here)
	})
}

// holds reports whether a pool would read a key from a keyspace. A Cluster leads
// to any of its nodes, since a slot's keys move before the slot does.
func holds(pool *routing.Pool, key []byte, here place) bool {
	if owner := (place{pool, pool.Place(key)}); owner == here || owner.store() == here.store() {
		return true
	}
	return pool.IsCluster() && slices.ContainsFunc(pool.Servers, func(s routing.Server) bool { return s.Address == here.address() })
}

func (l *listing) ask(servers []place, wire []byte, then func([]stage.Result)) {
	l.broadcast(servers, wire, protocol.Single, l.allAnswered(then))
}

func (l *listing) succeed(reply []byte) { l.finish(stage.Result{Reply: reply}) }

func (l *listing) fail(message string) {
	l.finish(stage.Result{Reply: redcon.AppendError(nil, message), Failed: true})
}

// scan serves SCAN, one server after another. A cursor with another tag starts
// over: SCAN may repeat keys, but must skip none.
func (l *listing) scan(req *protocol.Request) {
	cursor, err := strconv.ParseUint(string(req.Args[1]), 10, 64)
	if err != nil {
		l.fail("ERR invalid cursor")
		return
	}
	tag := l.placementDigest() % cursorTags
	position, servers := cursor/cursorTags, uint64(len(l.servers))
	if cursor%cursorTags != tag {
		position = 0
	}
	server := position % servers
	words := slices.Clone(req.Args)
	words[1] = strconv.AppendUint(nil, position/servers, 10)
	l.ask(l.servers[server:server+1], bulkArray(words...), func(results []stage.Result) {
		inner, keys := parsePage(results[0].Reply)
		var next uint64
		switch {
		case inner >= math.MaxUint64/cursorTags/servers:
			l.fail("ERR a server's cursor is too large for the proxy's")
			return
		case inner > 0:
			next = (inner*servers+server)*cursorTags + tag
		case server+1 < servers:
			next = (server+1)*cursorTags + tag
		}
		reply := redcon.AppendBulkUint(redcon.AppendArray(nil, 2), next)
		l.succeed(resp.AppendCommand(reply, l.shown(int(server), keys)...))
	})
}

// match serves KEYS.
func (l *listing) match(req *protocol.Request) {
	l.ask(l.servers, req.Wire, func(results []stage.Result) {
		var keys [][]byte
		for server, result := range results {
			keys = append(keys, l.shown(server, scalarsOf(result.Reply))...)
		}
		reply, account := bulkArray(keys...), l.Session.Client().Account
		if !account.Charge(len(reply)) {
			l.fail("ERR the reply is too large for this client's buffer (limits.client_buffer); use SCAN")
			return
		}
		account.Refund(len(reply))
		l.succeed(reply)
	})
}

// count serves DBSIZE. It is exact for small servers. For a larger one it takes off
// the stamps and copies, whose names the plan gives, but not leases, diverted keys or strays.
func (l *listing) count(req *protocol.Request) {
	l.ask(l.servers, req.Wire, func(sizes []stage.Result) {
		var total int64
		var mixed []int
		var queries []query
		var hidden []func(reply []byte) int64 // by query
		for server, result := range sizes {
			at, size := l.servers[server], numberOf(result.Reply)
			if size > smallServer && l.holdsMovingCopies(at) {
				if mixed = append(mixed, server); size > maxMixedServer {
					l.fail("ERR keys are changing servers, and are too many to count one by one; try again after the reshard")
					return
				}
				continue
			}
			total += size
			if size > smallServer {
				for _, wire := range l.countReservedRequests(at) {
					queries, hidden = append(queries, query{at, wire}), append(hidden, numberOf)
				}
				continue
			}
			queries, hidden = append(queries, query{at, firstPage}), append(hidden, func(reply []byte) int64 {
				if cursor, keys := parsePage(reply); cursor == 0 {
					return size - int64(len(l.shown(server, keys)))
				}
				return 0
			})
		}
		l.sendAll(queries, protocol.Single, l.allAnswered(func(results []stage.Result) {
			for i, result := range results {
				total -= hidden[i](result.Reply)
			}
			(&tally{listing: l, req: req, total: max(total, 0), left: mixed}).readOn(0)
		}))
	})
}

// countReservedRequests ask a server how many stamps, summaries and copies it holds.
func (l *listing) countReservedRequests(at place) (requests [][]byte) {
	var names [][]byte
	for _, key := range l.view.PermanentKeys(at.store()) {
		if name := []byte(key); !at.pool.IsCluster() || at.pool.Place(name) == at.index {
			names = append(names, name)
		}
	}
	for _, hot := range l.view.Plan.HotKeys {
		holder := l.view.Table.Pool(hot.Pool)
		if holder == nil {
			continue
		}
		for _, c := range hot.Copies {
			if name, index := c.Locate(holder, hot.Key); index >= 0 && (place{holder, index}).keyspace() == at.keyspace() {
				names = append(names, name)
			}
		}
	}
	together := max(len(names), 1)
	if at.pool.IsCluster() { // which takes only one slot's keys at once
		together = 1
	}
	for some := range slices.Chunk(names, together) {
		requests = append(requests, bulkArray(append([][]byte{[]byte("EXISTS")}, some...)...))
	}
	return requests
}

// pick serves RANDOMKEY. If no server's own choice may be shown, it looks further.
func (l *listing) pick(req *protocol.Request) {
	l.ask(l.servers, req.Wire, func(results []stage.Result) {
		var keys [][]byte
		for server, result := range results {
			if !isNull(result.Reply) {
				keys = append(keys, l.shown(server, [][]byte{scalarOf(result.Reply)})...)
			}
		}
		if len(keys) > 0 {
			l.succeed(redcon.AppendBulk(nil, keys[rand.IntN(len(keys))]))
		} else {
			l.ask(l.servers, firstPage, l.pickFromPages)
		}
	})
}

func (l *listing) pickFromPages(results []stage.Result) {
	var keys [][]byte
	complete := true
	for server, result := range results {
		cursor, page := parsePage(result.Reply)
		keys, complete = append(keys, l.shown(server, page)...), complete && cursor == 0
	}
	switch {
	case len(keys) > 0:
		l.succeed(redcon.AppendBulk(nil, keys[rand.IntN(len(keys))]))
	case !complete:
		l.fail("ERR too few of the servers' keys are this client's to pick one; use SCAN")
	default:
		l.succeed(l.spelling().null(nil))
	}
}

// parsePage reads a reply to SCAN.
func parsePage(reply []byte) (cursor uint64, keys [][]byte) {
	parts := elementsOf(reply)
	if len(parts) != 2 {
		return 0, nil
	}
	cursor, _ = strconv.ParseUint(string(scalarOf(parts[0])), 10, 64)
	return cursor, scalarsOf(parts[1])
}
