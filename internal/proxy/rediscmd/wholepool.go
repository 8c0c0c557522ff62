package rediscmd

import (
	"bytes"
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// flush sends FLUSHDB for FLUSHALL too: a server's other databases are not this pool's.
func (c *Client) flush(t *command.Task, req *protocol.Request) stage.Result {
	options := req.Args[1:]
	if len(options) > 1 || len(options) == 1 && !bytes.EqualFold(options[0], []byte("sync")) && !bytes.EqualFold(options[0], []byte("async")) {
		return command.Error("ERR syntax error")
	}
	req.Wire = command.Array(append([][]byte{[]byte("FLUSHDB")}, options...)...)
	return command.Flush(c, t, req, func(key []byte) []byte {
		return command.Array("PEXPIREAT", string(key), "9223372036854775807", "XX", "LT")
	})
}

// A listing is one command that reads key names, under the plan that it began with.
type listing struct {
	*Client
	task    *command.Task
	req     *protocol.Request
	routes  command.Routes
	servers []routing.Place
	pattern []byte        // the client's, if the servers were given a wider one
	failure *stage.Result // why some keys could not be shown
}

// lists is slow for such a command.
func lists(list func(*listing) stage.Result) serveFunc {
	return slow(func(c *Client, t *command.Task, req *protocol.Request) stage.Result {
		l := &listing{Client: c, task: t, req: req}
		if refusal := l.begin(); refusal.Failed {
			return refusal
		}
		if refusal := l.widenPattern(); refusal.Failed {
			return refusal
		}
		result := list(l)
		return *cmp.Or(l.failure, &result)
	})
}

// begin takes the first plan that holds none of the client's keys.
func (l *listing) begin() (refusal stage.Result) {
	var why string
	switch settled := l.task.WaitFor(l.Routes().Home.Timeout, func() bool {
		l.routes = l.Routes()
		why = l.routes.Obstacle()
		return why != "" || !l.routes.InHold()
	}); {
	case why != "":
		return command.Refused(l.Session, l.req, why)
	case !settled:
		return command.Error("ERR timed out waiting for keys to change servers")
	}
	l.servers = l.routes.Stores()
	return refusal
}

// shown keeps those of a server's keys that the client could read there.
func (l *listing) shown(at routing.Place, keys [][]byte) [][]byte {
	return slices.DeleteFunc(l.withClientNames(keys), func(key []byte) bool { return !l.access.maySee(key) || !l.routes.Reads(key, at) })
}

// page reads a server's reply to SCAN.
func (l *listing) page(at routing.Place, reply resp.Value) (cursor uint64, shown [][]byte) {
	parts := reply.Items()
	if len(parts) != 2 {
		return 0, nil
	}
	cursor, _ = strconv.ParseUint(parts[0].Text(), 10, 64)
	return cursor, l.shown(at, parts[1].Words())
}

// A cursor is (the server's cursor × servers + the server) × cursorTags + a tag of
// where keys live. That stays exact in a JavaScript number up to eight billion hash
// buckets in a pool.
const cursorTags = 1 << 20

// scan serves SCAN, one server after another. A cursor with another tag starts
// over: SCAN may repeat keys, but must skip none.
func (l *listing) scan() stage.Result {
	words := l.req.Args
	cursor, err := strconv.ParseUint(string(words[1]), 10, 64)
	if err != nil {
		return command.Error("ERR invalid cursor")
	}
	tag := l.routes.Digest() % cursorTags
	position, servers := cursor/cursorTags, uint64(len(l.servers))
	if cursor%cursorTags != tag {
		position = 0
	}
	server := position % servers
	words[1] = strconv.AppendUint(nil, position/servers, 10)
	result := l.task.Ask(l.routes.Server(l.servers[server]), command.Array(words...))
	if !command.Succeeded(result) {
		return result
	}
	inner, keys := l.page(l.servers[server], result.Reply)
	var next uint64
	switch {
	case inner >= math.MaxUint64/cursorTags/servers:
		return command.Error("ERR a server's cursor is too large for the proxy's")
	case inner > 0:
		next = (inner*servers+server)*cursorTags + tag
	case server+1 < servers:
		next = (server+1)*cursorTags + tag
	}
	return command.Reply(resp.AppendCommand(resp.AppendBulk(resp.AppendArray(nil, 2), strconv.FormatUint(next, 10)), keys...))
}

func (c *Client) keys(req *protocol.Request) command.Outcome {
	if !c.Listener().Allows(config.AllowKeys) {
		return c.Answer(command.NotAllowed(c, req, config.AllowKeys))
	}
	return lists((*listing).match)(c, req)
}

// match serves KEYS.
func (l *listing) match() stage.Result {
	replies, failure := command.Values(l.task.AskAll(l.servers, l.req.Wire))
	if failure != nil {
		return *failure
	}
	var keys [][]byte
	for i, reply := range replies {
		keys = append(keys, l.shown(l.servers[i], reply.Words())...)
	}
	reply, account := command.Array(keys...), l.Session.Client().Account
	if !account.Charge(len(reply)) {
		return command.Error("ERR the reply is too large for this client's buffer (limits.client_buffer); use SCAN")
	}
	account.Refund(len(reply))
	return command.Reply(reply)
}

// pick serves RANDOMKEY. If no server's own choice may be shown, it looks further.
func (l *listing) pick() stage.Result {
	var keys [][]byte
	choices, failure := command.Values(l.task.AskAll(l.servers, l.req.Wire))
	for i, choice := range choices {
		if !choice.IsNull() {
			keys = append(keys, l.shown(l.servers[i], [][]byte{choice.Bytes()})...)
		}
	}
	complete := true
	if failure == nil && len(keys) == 0 {
		var pages []resp.Value
		pages, failure = command.Values(l.task.AskAll(l.servers, firstPage))
		for i, page := range pages {
			cursor, shown := l.page(l.servers[i], page)
			keys, complete = append(keys, shown...), complete && cursor == 0
		}
	}
	switch {
	case failure != nil:
		return *failure
	case len(keys) > 0:
		return command.Reply(resp.AppendBulk(nil, keys[rand.IntN(len(keys))]))
	case !complete:
		return command.Error("ERR too few of the servers' keys are this client's to pick one; use SCAN")
	}
	return command.Reply(command.VersionOf(l.Session).Null(nil))
}

const (
	// smallServer is the most keys on a server that DBSIZE looks at one by one.
	smallServer = 2000
	// maxMixedServer is the most keys that it goes through to tell a server's own
	// from those that a reshard has copied to it or has yet to purge, from orphans, or from
	// the fence's records.
	maxMixedServer = 250_000
)

// firstPage lists all of a small server.
var firstPage = command.Array("SCAN", "0", "COUNT", strconv.Itoa(2*smallServer))

// count serves DBSIZE. It is exact for small servers. For a larger one it takes off
// the stamps and copies, whose names the plan gives, but not leases, diverted keys or strays.
func (l *listing) count() stage.Result {
	sizes, failure := command.Values(l.task.AskAll(l.servers, l.req.Wire))
	if failure != nil {
		return *failure
	}
	var total int64
	var mixed, asked []routing.Place
	var wires [][]byte
	small := map[routing.Place]int64{}
	for i, at := range l.servers {
		switch size := sizes[i].Int(); {
		case size <= smallServer:
			total, small[at] = total+size, size
			asked, wires = append(asked, at), append(wires, firstPage)
		case !l.holdsMovingCopies(at) && (len(at.Pool.Namespaces) == 0 && at.Pool.Counters == nil && at.Pool.Stampede.Fence == 0 || size > maxMixedServer):
			total += size
			for _, names := range command.Batches(at, l.reservedKeys(at)) {
				asked, wires = append(asked, at), append(wires, command.Array(append([]string{"EXISTS"}, names...)...))
			}
		case size <= maxMixedServer:
			mixed = append(mixed, at)
		default:
			return command.Error("ERR keys are changing servers, and are too many to count one by one; try again after the reshard")
		}
	}
	replies, failure := command.Values(l.task.AskEach(asked, func(i int) []byte { return wires[i] }))
	if failure != nil {
		return *failure
	}
	for i, at := range asked {
		if size, isSmall := small[at]; !isSmall {
			total -= replies[i].Int()
		} else if cursor, shown := l.page(at, replies[i]); cursor == 0 {
			total -= size - int64(len(shown))
		}
	}
	return l.countOneByOne(mixed, max(total, 0))
}

func (l *listing) holdsMovingCopies(at routing.Place) bool {
	r := l.routes.Plan.Reshard
	if r == nil || r.Phase == plan.PhaseChecking {
		return false
	}
	node := l.routes.Change.Node(at)
	return node != nil && (r.Switched() && node.Source || !r.Switched() && node.Destination)
}

// reservedKeys names the stamps, summaries and copies that a server may hold.
func (l *listing) reservedKeys(at routing.Place) (names []string) {
	for _, name := range l.routes.PermanentKeys(at.ID()) {
		if command.Accepts(at, []byte(name)) {
			names = append(names, name)
		}
	}
	for _, hot := range l.routes.Plan.HotKeys {
		holder := l.routes.Table.Pool(hot.Pool)
		if holder == nil {
			continue
		}
		for _, c := range hot.Copies {
			name, index := c.Locate(holder, hot.Key)
			if index >= 0 && command.KeyspaceOf(routing.Place{Pool: holder, Server: index}) == command.KeyspaceOf(at) {
				names = append(names, string(name))
			}
		}
	}
	return names
}

// countOneByOne adds the servers' own keys to total. If keys change servers meanwhile,
// the whole count starts over.
func (l *listing) countOneByOne(servers []routing.Place, total int64) stage.Result {
	for _, at := range servers {
		seen := map[uint64]bool{} // SCAN may repeat a key
		for cursor, more := uint64(0), true; more; more = cursor != 0 {
			if now := l.Routes(); now.InHold() || now.Plan.Routing != l.routes.Plan.Routing {
				if refusal := l.begin(); refusal.Failed {
					return refusal
				}
				return l.count()
			}
			wire := command.Array("SCAN", strconv.FormatUint(cursor, 10), "COUNT", strconv.Itoa(smallServer))
			result := l.task.Ask(l.Routes().Server(at), wire)
			if !command.Succeeded(result) {
				return result
			}
			var keys [][]byte
			cursor, keys = l.page(at, result.Reply)
			for _, key := range keys {
				seen[xxhash.Sum64(key)] = true
			}
		}
		total += int64(len(seen))
	}
	return command.Int(total)
}
