package redismove

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
)

const (
	// Long work stops to read the sources' reports this often, and copies what they have
	// reported once that is so many keys.
	reportInterval = 20 * time.Millisecond
	manyDirty      = 16 * maxBatch
)

// An Attempt trusts no copy but its own, and is over at its first error. Whatever
// it has sent can take effect only until the next attempt, or Tidy, begins.
type Attempt struct {
	move.Work
	sizes         sizes
	sources       []*source
	groups        [][]*source // of siblings
	destinations  []*destination
	reportsReadAt time.Time
}

// Follow prepares one attempt, and does no I/O.
func (m Mover) Follow(work move.Work) *Attempt {
	a := &Attempt{Work: work, sizes: m.sizes}
	for _, to := range work.Destinations {
		a.destinations = append(a.destinations, &destination{node: to.Node, checkAttached: work.CheckAttached, server: newServer(to.Place)})
	}
	for _, from := range work.Sources {
		a.sources = append(a.sources, &source{node: from.Node, server: newServer(from.Place), leaves: func(key []byte) *destination {
			if i, leaves := work.Leaves(from.Node, key); leaves {
				return a.destinations[i]
			}
			return nil
		}})
	}
	a.group()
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

// Open connects to every server, and shuts earlier attempts out.
func (a *Attempt) Open(ctx context.Context) error {
	err := each(ctx, a.AtOnce, a.destinations, func(ctx context.Context, d *destination) error { return d.open(ctx) })
	if err != nil {
		return classify(err)
	}
	// A successor starts only after this moment, so its fences will replace these.
	if err := a.CheckAttached(); err != nil {
		return err
	}
	return classify(each(ctx, a.AtOnce, a.sources, a.trySource))
}

// trySource makes sure that a source is no destination under another name, whose
// keys would pass for copies, and that it can be purged.
func (a *Attempt) trySource(ctx context.Context, src *source) error {
	replies, err := src.ask(ctx, cmd("GET", fenceKey), cmd("EVAL", armScript, 1, deletionKey, ""), cmd("UNLINK", deletionKey))
	if err != nil {
		return err
	}
	for _, d := range a.destinations {
		if d.token == replies[0].Text() && d.node != src.node {
			return fmt.Errorf("%w: %s and %s are one server", move.ErrImpossible, src.place, d.place)
		}
	}
	return nil
}

// Fill deletes the copies of earlier attempts, and goes through every key once.
func (a *Attempt) Fill(ctx context.Context) error {
	return inOrder(ctx, a.clear, a.measure, a.watch, a.findEchoes, a.copyAll, a.copyLarge)
}

// CatchUp copies what has changed. A large key that it finds changed is left for
// the next round, so that a hold does not wait for it.
func (a *Attempt) CatchUp(ctx context.Context) (move.Round, error) {
	if err := inOrder(ctx, a.copyLarge, a.copyChanges, a.updateStreams, a.checkDestinations); err != nil {
		return move.Round{}, err
	}
	round := move.Round{Whole: true}
	for _, src := range a.sources {
		for _, key := range src.large.names() {
			large := src.large.keys[string(key)]
			round.Whole = round.Whole && large.current
			if large.needsFreeze = large.needsFreeze || !large.current && large.tries >= maxTries; large.needsFreeze {
				round.ToFreeze = append(round.ToFreeze, move.Key{Source: src.node, Name: key})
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

func (a *Attempt) clear(ctx context.Context) error {
	return each(ctx, a.AtOnce, a.destinations, func(ctx context.Context, d *destination) error {
		return d.clear(ctx, func(key []byte) bool { return a.Arrives(d.node, key) })
	})
}

func (a *Attempt) watch(ctx context.Context) error {
	return a.eachServer(ctx, func(ctx context.Context, first *source) error { return first.watch(ctx) })
}

func (a *Attempt) checkDestinations(ctx context.Context) error {
	return each(ctx, a.AtOnce, a.destinations, func(ctx context.Context, d *destination) error { return d.checkFence(ctx) })
}

// copyAll takes a page from each source in turn, so that no reports wait long.
func (a *Attempt) copyAll(ctx context.Context) error {
	cursors := map[*source]*cursor{}
	for _, src := range a.sources {
		cursors[src] = &cursor{}
	}
	for slices.ContainsFunc(a.sources, func(src *source) bool { return !cursors[src].ended }) {
		err := a.eachServer(ctx, func(ctx context.Context, first *source) error {
			next := slices.IndexFunc(first.siblings, func(src *source) bool { return !cursors[src].ended })
			if err := a.keepUp(ctx, first); err != nil || next < 0 {
				return err
			}
			src := first.siblings[next]
			keys, err := src.page(ctx, cursors[src], a.Batch)
			if err != nil {
				return err
			}
			scanned := len(keys)
			keys = slices.DeleteFunc(keys, func(key []byte) bool { return src.leaves(key) == nil })
			if err := a.copyKeys(ctx, src, keys); err != nil {
				return err
			}
			return a.Pace(ctx, src.node, scanned, len(keys))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (a *Attempt) keepUp(ctx context.Context, first *source) error {
	isBehind := func(src *source) bool { return len(src.dirty.keys) >= manyDirty }
	if err := first.readReports(ctx); err != nil || !slices.ContainsFunc(first.siblings, isBehind) {
		return err
	}
	if len(first.siblings) > 1 {
		if _, _, err := first.inspect(ctx); err != nil {
			return err
		}
	}
	return a.copyEachDirty(ctx, first.inUse())
}

// keepUpWithAll is for between the pieces of a large key.
func (a *Attempt) keepUpWithAll(ctx context.Context) error {
	if time.Since(a.reportsReadAt) < reportInterval {
		return nil
	}
	defer func() { a.reportsReadAt = time.Now() }()
	return a.eachServer(ctx, a.keepUp)
}

func (a *Attempt) copyChanges(ctx context.Context) error {
	return a.eachServer(ctx, func(ctx context.Context, first *source) error {
		// The round trip of the first puts a turn of the server's loop before the second.
		if err := first.findUnreported(ctx); err != nil {
			return err
		}
		used := first.inUse() // the others keep what is reported after that INFO for the next round
		if err := first.readReports(ctx); err != nil {
			return err
		}
		return a.copyEachDirty(ctx, used)
	})
}

func (a *Attempt) copyEachDirty(ctx context.Context, sources []*source) error {
	for _, src := range sources {
		if err := a.copyDirty(ctx, src); err != nil {
			return err
		}
	}
	return nil
}

// copyDirty is not paced: it has to outrun the clients.
func (a *Attempt) copyDirty(ctx context.Context, src *source) error {
	keys := src.dirty.names()
	src.dirty = keyList[struct{}]{}
	for some := range slices.Chunk(keys, manyDirty) {
		if err := a.copyKeys(ctx, src, some); err != nil {
			return err
		}
		if len(keys) > manyDirty {
			if err := src.readReports(ctx); err != nil {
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

// Close ends the connections.
func (a *Attempt) Close() {
	for _, src := range a.sources {
		if src.Close(); src.tracking != nil {
			src.tracking.Close()
		}
	}
	for _, d := range a.destinations {
		d.Close()
	}
}
