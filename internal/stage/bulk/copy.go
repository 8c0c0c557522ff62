package bulk

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	// batchSize is how many keys share a round trip.
	batchSize = 128
	// maxRounds bounds the tries at a key whose placeholder keeps vanishing.
	maxRounds = 32
)

// batch is a store.Batch whose flush also fails for a reply that was noted.
type batch struct {
	*store.Batch
	Server
	err error
}

func (s Server) newBatch(ctx context.Context) *batch {
	return &batch{Batch: store.NewBatch(ctx, s.Conn), Server: s}
}

func (b *batch) note(reply store.Reply) { b.err = cmp.Or(b.err, reply.Err) }

func (b *batch) flush() error {
	err := b.Flush()
	return b.Blame(cmp.Or(b.err, err))
}

// inRounds gives keys to step a few at a time, and again those that it returns.
func (b *batch) inRounds(keys [][]byte, step func(keys [][]byte) (again [][]byte, err error)) (err error) {
	for some := range slices.Chunk(keys, batchSize) {
		for round := 0; len(some) > 0; round++ {
			if round == maxRounds {
				return b.Blame(errors.New("it keeps evicting new keys"))
			}
			if some, err = step(some); err != nil {
				return err
			}
		}
	}
	return nil
}

// Delete removes keys from a memcached. It goes by tokens, so that a request that
// comes late spares a key that has since been put there.
func (s Server) Delete(ctx context.Context, keys [][]byte) error {
	b := s.newBatch(ctx)
	nothing := func(put func(store.Reply)) { put(store.Reply{Outcome: store.Absent}) }
	return b.inRounds(keys, func(keys [][]byte) (changed [][]byte, err error) {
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
	})
}

// An ItemLayout keeps copies under the items' own keys.
type ItemLayout interface {
	store.Layout
	// Peek reads an item to be copied, which does not count as a use of it.
	Peek(key []byte) store.Request
}

// A Copy takes batches of keys from one memcached to another, through the steps of a
// fill together. It shares the placeholders that it finds, as their makers may have
// died, and deletes no item.
type Copy struct {
	// Layout is given the time on the target's clock.
	Layout func(now int64) ItemLayout
	Over   store.Outcome
	// SkipRefused passes over the items that the target has no room for.
	SkipRefused bool

	Copied int
	// Unfinished is set if placeholders may have been left.
	Unfinished bool
}

var errNoItem = errors.New("the source has no such item")

// Run copies some keys.
func (c *Copy) Run(ctx context.Context, from, to Server, keys [][]byte) error {
	source, target := from.newBatch(ctx), to.newBatch(ctx)
	return target.inRounds(keys, func(keys [][]byte) ([][]byte, error) { return c.fill(ctx, source, target, keys) })
}

// fill returns the keys for which something else came between its steps.
func (c *Copy) fill(ctx context.Context, from, to *batch, keys [][]byte) (lost [][]byte, err error) {
	stats, err := to.Stats(ctx, "")
	if err != nil {
		return nil, err
	}
	now, err := stats.Time()
	if err != nil {
		return nil, to.Blame(err)
	}
	layout := c.Layout(now)
	for _, key := range keys {
		fill := &store.Fill{Target: to, Layout: layout, Slot: store.Slot{Key: key}, Over: c.Over}
		fill.Read = func(put func(store.Reply)) {
			layout.Peek(key).Run(from, func(item store.Reply) {
				if from.note(item); item.Outcome == store.Absent {
					item.Err = errNoItem
				}
				put(item)
			})
		}
		fill.Done = func(reply store.Reply) {
			if reply.Outcome == store.Refused && c.SkipRefused {
				return
			}
			switch to.note(reply); reply.Outcome {
			case store.Stored:
				c.Copied++
			case store.Conflict:
				lost = append(lost, key)
			}
		}
		fill.Start()
	}
	c.Unfinished = true
	for _, step := range []*batch{to, from, to} { // claim, read, swap
		if err := step.flush(); err != nil {
			return nil, err
		}
	}
	c.Unfinished = false
	return lost, nil
}
