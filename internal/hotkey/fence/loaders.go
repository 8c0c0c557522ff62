package fence

import (
	"hash/maphash"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// maxLoaders bounds each of the two generations of a loop's loaders.
const maxLoaders = 16384

// loaders remembers each client's last miss of a key, until it sets the key.
//
// A ledger can only count, so it may take a writer's set for a reader's, and a server
// may lose it. Most readers set on the connection that missed, and this then tells that
// their load was overtaken. It never tells that one was not: a writer may share the
// connection.
type loaders struct{ newer, older map[loaderID]load }

// A load is a miss that a ledger has noted.
type load struct {
	era uint64 // the ledger's, at the time
	end instant
}

// A loaderID is a hash, so that it keeps no closed client in memory.
type loaderID uint64

var loaderSeed = maphash.MakeSeed()

func (r record) loader(op *stage.Op) loaderID {
	return loaderID(maphash.Comparable(loaderSeed, struct {
		client       pool.Account
		pool, record string
	}{op.Client.Account, r.pool.Name, r.name}))
}

func (all *loaders) add(id loaderID, l load) {
	if all.newer == nil || len(all.newer) == maxLoaders {
		all.older, all.newer = all.newer, map[loaderID]load{}
	}
	all.newer[id] = l
}

// find returns a load that is long over if it knows of none.
func (all *loaders) find(id loaderID) load {
	if l, known := all.newer[id]; known {
		return l
	}
	return all.older[id]
}

func (all *loaders) remove(id loaderID) {
	delete(all.newer, id)
	delete(all.older, id)
}
