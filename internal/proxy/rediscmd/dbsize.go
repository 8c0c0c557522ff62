package rediscmd

import (
	"strconv"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// smallServer is the most keys on a server that DBSIZE looks at one by one.
	smallServer = 2000
	// maxMixedServer is the most keys that it goes through to tell a server's own
	// from those that a reshard has copied to it, or has yet to purge.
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
		case !l.holdsMovingCopies(at):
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
