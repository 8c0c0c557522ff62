package memcachemove

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
)

const (
	// sampleSize is how many of a source's items tell where its memory goes. They come
	// in the order of the server's own hash, which no placement shares.
	sampleSize = 200_000
	// So many servers are sampled at a time, and so many asked for their stats.
	maxSampling, maxAsking = 8, 128
)

var errEnough = errors.New("the sample is complete")

// A Room is the destinations of one move, which may drop copies without a word, as they
// were when it was measured. Its errors wrap move.ErrImpossible unless they may pass.
type Room struct{ intakes []*Intake }

// Measure asks the memcached servers of a change. It passes over absent replicas, the
// sources to skip, and one that fails, which the sweep finds for itself.
func Measure(ctx context.Context, change *diff.Change, skip, absent func(*diff.Node) bool) (*Room, error) {
	r, intakes := &Room{}, map[*diff.Node]*Intake{}
	var sources []*diff.Node
	for _, node := range change.Nodes {
		if node.Protocol == protocol.Memcached && node.Destination && !absent(node) {
			intakes[node] = &Intake{Place: node.New, Added: node.Old.Pool == nil}
			r.intakes = append(r.intakes, intakes[node])
		}
		if node.Protocol == protocol.Memcached && node.Source && !skip(node) && !absent(node) {
			sources = append(sources, node)
		}
	}
	var mu sync.Mutex
	_ = bulk.Each(sources, maxSampling, func(node *diff.Node) error {
		shares, err := sample(ctx, change, node)
		if err != nil {
			return err
		}
		memory, err := ReadMemory(ctx, node.Old) // now that listing has freed expired items
		if err != nil {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		for _, place := range change.Destinations(node) {
			to := change.Node(place)
			if in := intakes[to]; in != nil {
				in.Inflows = append(in.Inflows, Inflow{Memory: memory, Share: shares[to], Stays: node.New.Pool != nil})
			}
			delete(shares, to) // several pools may list it
		}
		return nil
	})
	// Every server of a replicated pool counts as a destination, though most may get nothing.
	r.intakes = slices.DeleteFunc(r.intakes, func(in *Intake) bool {
		replicated := in.Place.Pool.Replication != nil || !in.Added && change.Node(in.Place).Old.Pool.Replication != nil
		return replicated && !in.Added && !slices.ContainsFunc(in.Inflows, func(flow Inflow) bool { return flow.Share > 0 })
	})
	return r, bulk.Each(r.intakes, maxAsking, func(in *Intake) (err error) {
		in.Memory, err = ReadMemory(ctx, in.Place)
		return err
	})
}

// sample returns the part of a source's bytes that goes to each destination.
func sample(ctx context.Context, change *diff.Change, source *diff.Node) (map[*diff.Node]float64, error) {
	shares, items, total := map[*diff.Node]float64{}, 0, 0.0
	err := bulk.List(ctx, source.Old, func(key []byte, size int) error {
		if recipients, owns := change.RecipientsFrom(source, key); owns && !protocol.IsReserved(key) {
			for _, to := range recipients {
				shares[change.Node(to)] += float64(size)
			}
		}
		total += float64(size)
		if items++; items == sampleSize {
			return errEnough
		}
		return nil
	})
	if err != nil && !errors.Is(err, errEnough) {
		return nil, err
	}
	for to := range shares {
		shares[to] /= total
	}
	return shares, nil
}

// Obstacle fails if the keys will not fit, given that none was copied yet.
func (r *Room) Obstacle() error {
	for _, in := range r.intakes {
		if err := in.Obstacle(); err != nil {
			return fmt.Errorf("%w: %w", move.ErrImpossible, err)
		}
	}
	return nil
}

// Check fails if a destination may have lost a copy since it was measured.
func (r *Room) Check(ctx context.Context) error {
	return bulk.Each(r.intakes, maxAsking, func(in *Intake) error {
		now, err := ReadMemory(ctx, in.Place)
		if err != nil {
			return err
		}
		if err := in.lossSince(now); err != nil {
			return fmt.Errorf("%w: %w", move.ErrImpossible, err)
		}
		return nil
	})
}
