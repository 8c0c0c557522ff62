package memcachemove

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// batchSize is how many keys share a round trip.
const batchSize = 128

type source struct {
	*pool.Client
	place       routing.Place
	noteFailure func(cause error)
}

// Open implements move.Mover.
func (m mover) Open(place routing.Place) move.Source {
	return &source{move.NewClient(), place, m.noteFailure}
}

// batch is a store.Batch whose flush also fails for a reply that was noted.
type batch struct {
	*store.Batch
	server
	err error
}

func (s server) newBatch(ctx context.Context) *batch {
	return &batch{Batch: store.NewBatch(ctx, s.conn), server: s}
}

func (b *batch) note(reply store.Reply) { b.err = cmp.Or(b.err, reply.Err) }

func (b *batch) flush() error {
	err := b.Flush()
	return b.blame(cmp.Or(b.err, err))
}

// inRounds gives keys to step a few at a time, and again those that it returns.
func (b *batch) inRounds(keys [][]byte, step func(keys [][]byte) (again [][]byte, err error)) (err error) {
	for some := range slices.Chunk(keys, batchSize) {
		for round := 0; len(some) > 0; round++ {
			if round == maxRounds {
				return b.blame(errors.New("it keeps evicting new keys"))
			}
			if some, err = step(some); err != nil {
				return err
			}
		}
	}
	return nil
}

// Delete implements move.Source. It goes by tokens, so that a request that comes
// late spares a key that has since been moved here.
func (s *source) Delete(ctx context.Context, keys [][]byte) error {
	return use(ctx, s.Client, s.place, func(at server) error {
		b := at.newBatch(ctx)
		return b.inRounds(keys, b.remove)
	})
}

// remove fills keys with nothing, and returns those that changed between its steps.
func (b *batch) remove(keys [][]byte) (changed [][]byte, err error) {
	nothing := func(put func(store.Reply)) { put(store.Reply{Outcome: store.Absent}) }
	for _, key := range keys {
		fill := &store.Fill{Target: b, Layout: store.Items{}, Slot: store.Slot{Key: key}, Over: store.Found, Read: nothing}
		fill.Done = func(reply store.Reply) {
			if b.note(reply); reply.Outcome == store.Conflict {
				changed = append(changed, key)
			}
		}
		fill.Start()
	}
	err = b.flush()
	return changed, err
}

// Move implements move.Filler.
func (s *source) Move(ctx context.Context, place routing.Place, keys [][]byte) (int, error) {
	var f filler
	err := useBoth(ctx, s.Client, move.Path{From: s.place, To: place}, func(from, to server) error {
		f.from, f.to = from.newBatch(ctx), to.newBatch(ctx)
		return f.to.inRounds(keys, func(keys [][]byte) ([][]byte, error) { return f.fill(ctx, keys) })
	})
	if f.claiming {
		s.noteFailure(err)
	}
	if lacksRoom(err) {
		err = fmt.Errorf("%w: %w", move.ErrImpossible, err)
	}
	return f.moved, err
}

// filler takes batches of keys through the steps of a fill together.
type filler struct {
	from, to *batch
	moved    int
	claiming bool // placeholders may be left
}

// fill copies the keys that have no copy yet, and returns those for which something
// else came between its steps. It shares the placeholders that it finds, as their
// makers may have died.
func (f *filler) fill(ctx context.Context, keys [][]byte) (lost [][]byte, err error) {
	stats, err := f.to.stats(ctx, "")
	if err != nil {
		return nil, err
	}
	now, err := stats.time()
	if err != nil {
		return nil, f.to.blame(err)
	}
	items := store.Items{Deadline: now + placeholderTicks}
	for _, key := range keys {
		fill := &store.Fill{Target: f.to, Layout: items, Slot: store.Slot{Key: key}, Over: store.Pending}
		fill.Read = func(put func(store.Reply)) {
			items.Peek(key).Run(f.from, func(item store.Reply) {
				f.from.note(item)
				put(item)
			})
		}
		fill.Done = func(reply store.Reply) {
			switch f.to.note(reply); reply.Outcome {
			case store.Stored:
				f.moved++
			case store.Conflict:
				lost = append(lost, key)
			}
		}
		fill.Start()
	}
	f.claiming = true
	for _, step := range []*batch{f.to, f.from, f.to} { // claim, read, swap
		if err := step.flush(); err != nil {
			return nil, err
		}
	}
	f.claiming = false
	return lost, nil
}
