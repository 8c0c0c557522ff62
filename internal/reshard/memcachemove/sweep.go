package memcachemove

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// maxRounds bounds the tries at a key whose placeholder keeps vanishing.
	maxRounds = 8
	// maxPlaceholderSize is above what memcached adds to the key of an empty item.
	maxPlaceholderSize = 80
)

var errNoCAS = errors.New("it gives no CAS tokens, as when run with -C")

type source struct {
	move.Links[client]
	place routing.Place
}

func newSource(place routing.Place) *source {
	return &source{Links: move.Links[client]{Wrap: newClient}, place: place}
}

// Open implements move.Mover.
func (mover) Open(ctx context.Context, place routing.Place) (move.Source, error) {
	s := newSource(place)
	if err := s.Use(ctx, func([]client) error { return nil }, place); err != nil {
		return nil, err
	}
	return s, nil
}

// Scan implements move.Source.
func (s *source) Scan(ctx context.Context, visit func(keys [][]byte) error) error {
	return scan(ctx, s.place, math.MaxInt, visit)
}

// Delete implements move.Source.
func (s *source) Delete(ctx context.Context, keys [][]byte) error {
	return s.inBatches(ctx, keys, func(c client, batch [][]byte) error {
		_, err := c.ask(batch, deleteRequest)
		return err
	})
}

func (s *source) inBatches(ctx context.Context, keys [][]byte, work func(client, [][]byte) error) error {
	return s.Use(ctx, func(c []client) error {
		for batch := range slices.Chunk(keys, batchSize) {
			if err := work(c[0], batch); err != nil {
				return err
			}
		}
		return nil
	}, s.place)
}

// Tidy implements move.Tidier.
func (mover) Tidy(ctx context.Context, place routing.Place) error {
	s := newSource(place)
	defer s.Close()
	return scan(ctx, place, maxPlaceholderSize, func(keys [][]byte) error {
		return s.inBatches(ctx, keys, releasePlaceholders)
	})
}

func releasePlaceholders(c client, keys [][]byte) error {
	found, err := c.ask(keys, inspectRequest)
	if err != nil {
		return err
	}
	sent := 0
	for i, item := range found {
		if item.isPlaceholder() {
			c.send(releaseRequest(keys[i], item.cas))
			sent++
		} else if item.won {
			c.send(memcache.ReturnLeaseRequest(keys[i], item.cas))
			sent++
		}
	}
	_, err = c.statuses(sent)
	return err
}

// Move implements move.Source.
func (s *source) Move(ctx context.Context, to routing.Place, keys [][]byte) (int, error) {
	var f filler
	err := s.Use(ctx, func(clients []client) error {
		f.from, f.to = clients[0], clients[1]
		return move.InRounds(to, keys, batchSize, maxRounds, func(batch [][]byte, again bool) ([][]byte, error) {
			return f.fill(ctx, batch, again)
		})
	}, s.place, to)
	return f.moved, err
}

// filler takes batches of keys through the steps of a fill together.
type filler struct {
	from, to client
	moved    int
}

// placeholder is one of the sweep's own.
type placeholder struct {
	key   []byte
	token uint64
}

// fill returns the keys for which something else came between its steps.
func (f *filler) fill(ctx context.Context, keys [][]byte, again bool) (lost [][]byte, err error) {
	held, lost, err := f.claim(keys, again)
	if err != nil {
		return nil, err
	}
	// The placeholders fence this fill only if they were put before the switch.
	if err := ctx.Err(); err != nil {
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

// claim puts placeholders for the keys that still need a fill. It takes over those
// it finds, as their makers may have died. But a writer's that has appeared since
// the first round is like one that comes after the sweep: that writer is at work.
func (f *filler) claim(keys [][]byte, again bool) (held []placeholder, lost [][]byte, err error) {
	found, err := f.to.ask(keys, inspectRequest)
	if err != nil {
		return nil, nil, err
	}
	var tried [][]byte
	for i, item := range found {
		switch {
		case item.code == miss:
			f.to.send(claimRequest(keys[i], bySweep, " ME"))
		case item.isPlaceholder() && (item.flags == bySweep || !again):
			f.to.send(claimRequest(keys[i], bySweep, fmt.Sprintf(" C%d", item.cas)))
		default:
			continue
		}
		tried = append(tried, keys[i])
	}
	claims, err := f.to.statuses(len(tried))
	for i, claim := range claims {
		switch {
		case claim.code != succeeded:
			lost = append(lost, tried[i])
		case claim.cas == 0:
			return nil, nil, move.Blame(f.to.place, errNoCAS)
		default:
			held = append(held, placeholder{tried[i], claim.cas})
		}
	}
	return held, lost, err
}
