package memcachemove

import (
	"context"
	"errors"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

var errNoCAS = errors.New("it gives no CAS tokens, as when run with -C")

type source struct {
	*move.Links[client]
	place routing.Place
	doubt func(cause error)
}

func newLinks() *move.Links[client] { return &move.Links[client]{Wrap: newClient} }

// Open implements move.Mover.
func (m mover) Open(ctx context.Context, place routing.Place) (move.Source, error) {
	s := &source{Links: newLinks(), place: place, doubt: m.doubt}
	if err := s.Use(ctx, func([]client) error { return nil }, place); err != nil {
		return nil, err
	}
	return s, nil
}

// Scan implements move.Source.
func (s *source) Scan(ctx context.Context, visit func(keys [][]byte) error) error {
	return scan(ctx, s.place, visit)
}

// Delete implements move.Source. It goes by tokens, so that a request that comes
// late spares a key that has since been moved here.
func (s *source) Delete(ctx context.Context, keys [][]byte) error {
	return s.Use(ctx, func(c []client) error {
		return move.InRounds(s.place, keys, batchSize, maxRounds, func(batch [][]byte, _ bool) ([][]byte, error) {
			return remove(c[0], batch)
		})
	}, s.place)
}

// remove returns the keys that changed between its steps.
func remove(c client, keys [][]byte) (changed [][]byte, err error) {
	versions, err := c.ask(keys, tokenRequest)
	if err != nil {
		return nil, err
	}
	var found [][]byte
	for i, version := range versions {
		if version.code == succeeded {
			c.send(releaseRequest(keys[i], version.cas))
			found = append(found, keys[i])
		}
	}
	replies, err := c.statuses(len(found))
	for i, reply := range replies {
		if reply.code == replaced {
			changed = append(changed, found[i])
		}
	}
	return changed, err
}

// Move implements move.Source.
func (s *source) Move(ctx context.Context, to routing.Place, keys [][]byte) (int, error) {
	var f filler
	err := s.Use(ctx, func(clients []client) error {
		f.from, f.to = clients[0], clients[1]
		return move.InRounds(to, keys, batchSize, maxRounds, func(batch [][]byte, _ bool) ([][]byte, error) {
			return f.fill(batch)
		})
	}, s.place, to)
	if f.claiming {
		s.doubt(err)
	}
	if lacksRoom(err) {
		err = fmt.Errorf("%w: %w", move.ErrImpossible, err)
	}
	return f.moved, err
}

// filler takes batches of keys through the steps of a fill together.
type filler struct {
	from, to client
	moved    int
	claiming bool // placeholders may be left
}

type placeholder struct {
	key   []byte
	token uint64
}

// fill returns the keys for which something else came between its steps.
func (f *filler) fill(keys [][]byte) (lost [][]byte, err error) {
	held, err := f.claim(keys)
	if err != nil {
		return nil, err
	}
	for _, p := range held {
		f.from.send(peekRequest(p.key))
	}
	present := make([]bool, len(held))
	var leases [][]byte
	for i, p := range held {
		item, err := f.from.item()
		if err != nil {
			return nil, err
		}
		present[i] = worthCopying(item)
		f.to.send(swapRequest(p.key, p.token, item))
		if item.Won {
			leases = append(leases, memcache.ReturnLeaseRequest(p.key, item.CAS))
		}
	}
	for _, lease := range leases {
		f.from.send(lease)
	}
	if _, err := f.from.statuses(len(leases)); err != nil {
		return nil, err
	}
	swaps, err := f.to.statuses(len(held))
	f.claiming = err != nil
	for i, swap := range swaps {
		switch {
		case !present[i]:
		case swap.code == succeeded:
			f.moved++
		default:
			lost = append(lost, held[i].key)
		}
	}
	return lost, err
}

// claim returns the placeholders of the keys that have no copy yet. It shares those
// it finds, as their makers may have died.
func (f *filler) claim(keys [][]byte) (held []placeholder, err error) {
	stats, err := f.to.stats("")
	if err != nil {
		return nil, err
	}
	now, err := stats.time()
	if err != nil {
		return nil, move.Blame(f.to.place, err)
	}
	f.claiming = true
	versions, err := f.to.ask(keys, func(key []byte) []byte { return claimRequest(key, now) })
	for i, version := range versions {
		switch {
		case version.code == miss:
			return nil, move.Blame(f.to.place, errNoMemory)
		case version.cas == 0:
			return nil, move.Blame(f.to.place, errNoCAS)
		case version.leased:
			held = append(held, placeholder{keys[i], version.cas})
		}
	}
	return held, err
}
