package redismove

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gomodule/redigo/redis"
	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
)

const (
	// Long work stops to hear the sources this often, and copies what they have
	// reported once that is so many keys.
	hearingInterval = 20 * time.Millisecond
	manyDirty       = 16 * maxBatch
)

type attempt struct {
	move.Work
	sizes        sizes
	feeds        []*feed
	destinations []*destination
	heardAt      time.Time
}

// Follow implements move.Follower.
func (m mover) Follow(work move.Work) move.Attempt {
	a := &attempt{Work: work, sizes: m.sizes}
	for _, to := range work.Destinations {
		a.destinations = append(a.destinations, &destination{node: to.Node, entitled: work.Entitled, server: newServer(to.Place)})
	}
	for _, from := range work.Sources {
		a.feeds = append(a.feeds, &feed{node: from.Node, server: newServer(from.Place), leaves: func(key []byte) *destination {
			if i, leaves := work.Leaves(from.Node, key); leaves {
				return a.destinations[i]
			}
			return nil
		}})
	}
	return a
}

// each works on several servers at a time, and starts on no more after an error.
func each[S any](ctx context.Context, atOnce int, servers []S, work func(context.Context, S) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for _, s := range servers {
		group.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			return work(ctx, s)
		})
	}
	return group.Wait()
}

// Open implements move.Attempt.
func (a *attempt) Open(ctx context.Context) error {
	err := each(ctx, a.AtOnce, a.destinations, func(ctx context.Context, d *destination) error { return d.open(ctx) })
	if err != nil {
		return classify(err)
	}
	// A successor starts only after this moment, so its fences will replace these.
	if err := a.Entitled(); err != nil {
		return err
	}
	return classify(each(ctx, a.AtOnce, a.feeds, a.trySource))
}

// trySource makes sure that a source is no destination under another name, whose
// keys would pass for copies, and that it can be purged.
func (a *attempt) trySource(ctx context.Context, f *feed) error {
	replies, err := f.ask(ctx, cmd("GET", fenceKey), cmd("EVAL", armScript, 1, deletionKey, ""), cmd("UNLINK", deletionKey))
	if err != nil {
		return err
	}
	token, _ := redis.String(replies[0], nil)
	for _, d := range a.destinations {
		if d.token == token && d.node != f.node {
			return fmt.Errorf("%w: %s and %s are one server", move.ErrImpossible, f.place, d.place)
		}
	}
	return nil
}

// Fill implements move.Attempt.
func (a *attempt) Fill(ctx context.Context) error {
	return inOrder(ctx, a.clear, a.measure, a.watch, a.findEchoes, a.copyAll, a.copyLarge)
}

// CatchUp implements move.Attempt. A large key that it finds changed is left for
// the next round, so that a hold does not wait for it.
func (a *attempt) CatchUp(ctx context.Context) (move.Round, error) {
	if err := inOrder(ctx, a.copyLarge, a.copyChanges, a.updateStreams, a.checkDestinations); err != nil {
		return move.Round{}, err
	}
	round := move.Round{Whole: true}
	for _, f := range a.feeds {
		for _, key := range f.large.names() {
			large := f.large.keys[string(key)]
			round.Whole = round.Whole && large.current
			if large.restless = large.restless || !large.current && large.tries >= maxTries; large.restless {
				round.Restless = append(round.Restless, move.Key{Source: f.node, Name: key})
			}
		}
	}
	return round, nil
}

func inOrder(ctx context.Context, steps ...func(context.Context) error) error {
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return classify(err)
		}
	}
	return nil
}

func (a *attempt) clear(ctx context.Context) error {
	return each(ctx, a.AtOnce, a.destinations, func(ctx context.Context, d *destination) error {
		return d.clear(ctx, func(key []byte) bool { return a.Arrives(d.node, key) })
	})
}

func (a *attempt) watch(ctx context.Context) error {
	return each(ctx, a.AtOnce, a.feeds, func(ctx context.Context, f *feed) error { return f.watch(ctx) })
}

func (a *attempt) checkDestinations(ctx context.Context) error {
	return each(ctx, a.AtOnce, a.destinations, func(ctx context.Context, d *destination) error { return d.check(ctx, 0) })
}

// copyAll takes a page from each source in turn, so that none goes long unheard.
func (a *attempt) copyAll(ctx context.Context) error {
	cursors := map[*feed]*cursor{}
	for _, f := range a.feeds {
		cursors[f] = &cursor{}
	}
	for slices.ContainsFunc(a.feeds, func(f *feed) bool { return !cursors[f].ended }) {
		err := each(ctx, a.AtOnce, a.feeds, func(ctx context.Context, f *feed) error {
			if err := a.keepUp(ctx, f); err != nil || cursors[f].ended {
				return err
			}
			keys, err := f.page(ctx, cursors[f], a.Batch)
			if err != nil {
				return err
			}
			scanned := len(keys)
			keys = slices.DeleteFunc(keys, func(key []byte) bool { return f.leaves(key) == nil })
			if err := a.copyKeys(ctx, f, keys); err != nil {
				return err
			}
			return a.Pace(ctx, f.node, scanned, len(keys))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (a *attempt) keepUp(ctx context.Context, f *feed) error {
	if err := f.hear(ctx); err != nil || len(f.dirty.keys) < manyDirty {
		return err
	}
	return a.copyDirty(ctx, f)
}

// breathe is for between the pieces of a large key.
func (a *attempt) breathe(ctx context.Context) error {
	if time.Since(a.heardAt) < hearingInterval {
		return nil
	}
	defer func() { a.heardAt = time.Now() }()
	return each(ctx, a.AtOnce, a.feeds, a.keepUp)
}

func (a *attempt) copyChanges(ctx context.Context) error {
	return each(ctx, a.AtOnce, a.feeds, func(ctx context.Context, f *feed) error {
		// The round trip of the first puts a turn of the server's loop before the second.
		if err := f.findUnreported(ctx); err != nil {
			return err
		}
		if err := f.hear(ctx); err != nil {
			return err
		}
		return a.copyDirty(ctx, f)
	})
}

// copyDirty is not paced: it has to outrun the clients.
func (a *attempt) copyDirty(ctx context.Context, f *feed) error {
	keys := f.dirty.names()
	f.dirty = keyList[struct{}]{}
	for some := range slices.Chunk(keys, manyDirty) {
		if err := a.copyKeys(ctx, f, some); err != nil {
			return err
		}
		if len(keys) > manyDirty {
			if err := f.hear(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

// changedUnderway tells an error that only means that a key is no longer what it was.
func changedUnderway(err error) bool {
	return isReply(err, "WRONGTYPE", "ERR no such key", "NOGROUP") || errors.Is(err, errEvicted)
}

// Close implements move.Attempt.
func (a *attempt) Close() {
	for _, f := range a.feeds {
		f.close()
	}
	for _, d := range a.destinations {
		d.Close()
	}
}
