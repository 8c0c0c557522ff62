package stampede

import (
	"crypto/sha256"
	"fmt"
	"hash/maphash"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// recordLife is how many leases long a record stays. While one outlasts its
// lease, nobody waits and nobody can take another.
const recordLife = 5

// A leaseEnd is the time at which a lease ends, which also tells it from the key's
// other leases. It wraps every five days, so as to fit in memcached's flags.
type leaseEnd uint32

const leaseTick = 100 * time.Microsecond

func leaseEndAt(t time.Time) leaseEnd { return leaseEnd(t.UnixNano() / int64(leaseTick)) }

func (e leaseEnd) left(now time.Time) time.Duration {
	return time.Duration(int32(e-leaseEndAt(now))) * leaseTick
}

// A record is a key's lease as its owner holds it. It has a name of its own,
// because memcached's plain get would see a placeholder under the key as a hit.
type record struct {
	dialect store.Dialect
	owner   store.Sender
	name    string
}

func (g *guard) record(op *stage.Op, key []byte) record {
	digest := sha256.Sum256(key)
	name, owner := fmt.Sprintf("%slease:%x", protocol.ReservedPrefix, digest[:16]), op.Owner
	if op.Pool.IsCluster() { // where a server takes only the names of its own slots
		owner = op.Pool.Place([]byte(name))
	}
	if op.Pool.Replication == nil {
		return record{g.dialect, g.env.Server(op.Pool, owner), name}
	}
	if primary := g.service.Primary(op.Pool.Holders(nil, key)); primary >= 0 {
		owner = primary
	}
	return record{g.dialect, store.Impatient{Sender: g.env.Server(op.Pool, owner)}, name}
}

// take tries for a lease of the given length, and reports whichever is in force: a new
// one if Stored, another's if Found, and none if that was Absent when looked at.
func (r record) take(length time.Duration, then func(store.Reply, leaseEnd)) {
	ends := leaseEndAt(time.Now().Add(length))
	r.dialect.AddNumber([]byte(r.name), uint32(ends), recordLife*length).Run(r.owner, func(added store.Reply) {
		if added.Outcome != store.Conflict {
			then(added, ends)
			return
		}
		r.dialect.GetNumber([]byte(r.name)).Run(r.owner, func(found store.Reply) { then(found, leaseEnd(found.Flags)) })
	})
}

// remove is not waited for: if it fails, the record expires.
func (r record) remove() { r.dialect.Delete([]byte(r.name)).Run(r.owner, nil) }

// holders remembers which of a loop's clients were granted which leases. A newer
// grant may push one out, whose holder then waits like any other reader.
type holders [1024]uint64

type grant struct {
	client pool.Account
	record string
	ends   leaseEnd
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
