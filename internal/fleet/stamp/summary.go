package stamp

import (
	"bytes"
	"compress/gzip"
	"io"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// maxSummarySize is above the largest plan.
const maxSummarySize = 2 << 20

func pack(summary *plan.Summary) []byte {
	var packed bytes.Buffer
	w, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed) // the level is valid, and a buffer takes anything
	_, _ = io.WriteString(w, plan.Encode(summary))
	_ = w.Close()
	return packed.Bytes()
}

// unpack returns nil for anything but a summary of the fleet's.
func (f Fleet) unpack(packed []byte) *plan.Summary {
	r, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil
	}
	text, _ := io.ReadAll(io.LimitReader(r, maxSummarySize)) // what is cut short does not decode
	if summary, err := plan.Decode[plan.Summary](text); err == nil && summary.Fleet == string(f) {
		return summary
	}
	return nil
}

// record stores a packed summary, unless the server has that epoch's or a later one.
func (f Fleet) record(store Store, pool string, epoch int64, packed []byte) error {
	for range maxSwaps {
		item, err := store.Get(plan.SummaryKey(pool))
		if err != nil || bytes.Equal(item.Value, packed) {
			return err
		}
		if stored := f.unpack(item.Value); stored != nil && stored.Epoch >= epoch {
			return nil
		}
		if swapped, err := store.Swap(plan.SummaryKey(pool), item, packed, 0); swapped || err != nil {
			return err
		}
	}
	return errContended
}

// Summaries returns, for each pool of a table, the newest summary on its servers.
func (f Fleet) Summaries(table *routing.Table, servers Servers) map[string]*plan.Summary {
	pools := poolsAt(table)
	found := askAll(among(servers, pools), func(at routing.Location, store Store) (map[string]*plan.Summary, error) {
		summaries := map[string]*plan.Summary{}
		for _, pool := range pools[at] {
			var err error
			if summaries[pool], err = f.summaryAt(store, pool); err != nil {
				return nil, err
			}
		}
		return summaries, nil
	})
	newest := map[string]*plan.Summary{}
	for _, summaries := range found {
		for pool, summary := range summaries {
			if summary != nil && summary.Supersedes(newest[pool]) {
				newest[pool] = summary
			}
		}
	}
	return newest
}

// summaryAt also looks at the pool that the stamp names, which this one may have
// been renamed from. It may as well be someone else's, so only its epoch and outages count.
func (f Fleet) summaryAt(store Store, pool string) (*plan.Summary, error) {
	item, err := store.Get(plan.SummaryKey(pool))
	own := f.unpack(item.Value)
	var stamp Stamp
	if err == nil {
		stamp, _, err = f.read(store)
	}
	if err != nil || stamp.Pool == "" || stamp.Pool == pool {
		return own, err
	}
	item, err = store.Get(plan.SummaryKey(stamp.Pool))
	switch other := f.unpack(item.Value); {
	case other == nil:
	case own == nil:
		other.Token, other.Homes, other.Leftovers, other.Foreign = "", nil, nil, true
		return other, err
	case other.Epoch > own.Epoch && len(other.Outages)+len(other.Replication.Absences) > 0:
		own.Claim, own.Outages, own.Replication = other.Claim, other.Outages, other.Replication
	}
	return own, err
}

// Stamped returns a claim with the latest epoch on some servers, and those that have a stamp.
func (f Fleet) Stamped(servers Servers) (claim plan.Claim) {
	for at, stamp := range askAll(servers, func(_ routing.Location, store Store) (Stamp, error) {
		stamp, _, err := f.read(store)
		return stamp, err
	}) {
		if stamp.exists() {
			claim.Epoch, claim.Witnesses = max(claim.Epoch, stamp.Epoch), append(claim.Witnesses, at)
		}
	}
	return claim
}

// Restorer returns what puts a view's summary back on a server.
func Restorer(view *plan.View) func(routing.Location, Store) {
	packed := sync.OnceValue(func() []byte { return pack(view.Summary()) })
	return func(at routing.Location, store Store) {
		for _, pool := range poolsAt(view.Table)[at] {
			_ = Fleet(view.Plan.Fleet).record(store, pool, view.Plan.Epoch, packed()) // the stamp alone still has a newcomer fence this proxy
		}
	}
}

// poolsAt names the pools that list each location. It leaves out Cluster and
// Sentinel pools, whose keys the proxy never moves.
func poolsAt(tables ...*routing.Table) map[routing.Location][]string {
	pools := map[routing.Location][]string{}
	for _, table := range tables {
		for _, place := range table.DeclaredPlaces() {
			if at := place.Location(); !place.Pool.Managed() && !slices.Contains(pools[at], place.Pool.Name) {
				pools[at] = append(pools[at], place.Pool.Name)
			}
		}
	}
	return pools
}
