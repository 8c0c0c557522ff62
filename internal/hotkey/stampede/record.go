package stampede

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"hash/maphash"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// recordLife is how many leases long a record stays. While one outlasts its
// lease, nobody waits and nobody can take another.
const recordLife = 5

// A stamp is the time at which a lease ends, which also tells it from the key's
// other leases. It wraps every five days, so as to fit in memcached's flags.
type stamp uint32

const stampTick = 100 * time.Microsecond

func stampAt(t time.Time) stamp { return stamp(t.UnixNano() / int64(stampTick)) }

func (s stamp) left(now time.Time) time.Duration {
	return time.Duration(int32(s-stampAt(now))) * stampTick
}

// A record is a key's lease as its owner holds it. It has a name of its own,
// because memcached's plain get would see a placeholder under the key as a hit.
type record struct {
	owner     stage.Server
	name      string
	memcached bool
}

func (g *guard) record(op *stage.Op, key []byte) record {
	digest := sha256.Sum256(key)
	name, owner := fmt.Sprintf("%slease:%x", protocol.ReservedPrefix, digest[:16]), op.Owner
	if op.Pool.IsCluster() { // where a server takes only the names of its own slots
		owner = op.Pool.Place([]byte(name))
	}
	return record{owner: g.env.Server(op.Pool, owner), name: name, memcached: op.Pool.Protocol == protocol.Memcached}
}

// standing is what an attempt to take a lease found.
type standing uint8

const (
	won standing = iota
	lost
	removed // lost, but gone when looked at
	unknown
)

// take tries for a lease of the given length, and reports whichever is in force.
func (r record) take(length time.Duration, then func(standing, stamp)) {
	ends, life := stampAt(time.Now().Add(length)), recordLife*length
	var request []byte
	if r.memcached {
		// One second for rounding up, and one because the clock may be about to tick.
		request = fmt.Appendf(nil, "add %s %d %d 0\r\n\r\n", r.name, ends, int64(life/time.Second)+2)
	} else {
		request = resp.AppendCommand(nil, "SET", r.name, fmt.Sprint(ends), "NX", "PX", fmt.Sprint(life.Milliseconds()))
	}
	r.send(request, func(result stage.Result) {
		switch string(result.Reply) {
		case "+OK\r\n", "STORED\r\n":
			then(won, ends)
		case "$-1\r\n", "NOT_STORED\r\n":
			r.inspect(then)
		default:
			then(unknown, 0)
		}
	})
}

func (r record) inspect(then func(standing, stamp)) {
	request, shape, beforeStamp := resp.AppendCommand(nil, "GET", r.name), protocol.Single, "\n"
	if r.memcached {
		request, shape, beforeStamp = fmt.Appendf(nil, "mg %s f\r\n", r.name), protocol.Meta, "HD f"
	}
	r.owner.Send(stage.Client{}, request, shape, func(result stage.Result) {
		_, digits, _ := bytes.Cut(result.Reply, []byte(beforeStamp))
		switch ends, err := strconv.ParseUint(string(bytes.TrimSpace(digits)), 10, 32); {
		case err == nil:
			then(lost, stamp(ends))
		case string(result.Reply) == "$-1\r\n" || string(result.Reply) == "EN\r\n":
			then(removed, 0)
		default:
			then(unknown, 0)
		}
	})
}

// remove is not waited for: if it fails, the record expires.
func (r record) remove() {
	ignore := func(stage.Result) {}
	if r.memcached {
		r.send(fmt.Appendf(nil, "delete %s\r\n", r.name), ignore)
	} else {
		r.send(resp.AppendCommand(nil, "DEL", r.name), ignore)
	}
}

func (r record) send(request []byte, done stage.Done) {
	r.owner.Send(stage.Client{}, request, protocol.Single, done)
}

// holders remembers which of a loop's clients were granted which leases. A newer
// grant may push one out, whose holder then waits like any other reader.
type holders [1024]uint64

type grant struct {
	client pool.Account
	record string
	ends   stamp
}

var grantSeed = maphash.MakeSeed()

func (h *holders) add(g grant) {
	hash := maphash.Comparable(grantSeed, g)
	h[hash%uint64(len(h))] = hash
}

func (h *holders) has(g grant) bool {
	hash := maphash.Comparable(grantSeed, g)
	return h[hash%uint64(len(h))] == hash
}
