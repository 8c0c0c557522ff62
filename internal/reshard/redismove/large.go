package redismove

import (
	"context"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
)

// maxTries is how often a large key is copied before its writes have to wait.
const maxTries = 2

// A largeKey is copied in pieces, under partKey until it is whole.
type largeKey struct {
	kind kind
	// stale is set by each change, and cleared when a copy begins.
	stale bool
	// current means that the copy had every change when this round began.
	current bool
	// extensible means that the copy is a stream that only needs bringing up to date.
	extensible  bool
	tries       int
	needsFreeze bool
}

// eachStale works on one key at a time, so one partKey is enough.
func (a *Attempt) eachStale(work func(src *source, key []byte, large *largeKey) error) error {
	for _, src := range a.sources {
		for _, key := range src.large.names() {
			if large := src.large.keys[string(key)]; large.stale {
				if err := work(src, key, large); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (a *Attempt) copyLarge(ctx context.Context) error {
	return a.eachStale(func(src *source, key []byte, large *largeKey) error {
		if large.extensible {
			return nil
		}
		// What was reported until now is no reason to stop halfway.
		if err := src.readReports(ctx); err != nil {
			return err
		}
		items, err := src.describe(ctx, key)
		if err != nil {
			return err
		}
		if !a.isLarge(items[0]) {
			src.large.remove(key)
			return a.copyKeys(ctx, src, [][]byte{key})
		}
		large.kind, large.stale, large.current = items[0].kind, false, true
		large.tries++
		to := src.leaves(key)
		if err = to.commit(ctx, write{commands: []pool.Request{cmd("UNLINK", key, partKey)}}); err == nil {
			err = to.check(ctx, items[0].size)
		}
		if err == nil {
			err = a.copyPieces(ctx, src, items[0], large)
		}
		if changedUnderway(err) {
			large.stale, err = true, nil
		}
		return err
	})
}

func (a *Attempt) copyPieces(ctx context.Context, src *source, it item, large *largeKey) error {
	to, part := src.leaves(it.key), []byte(partKey)
	if it.kind == kindStream {
		if same, err := a.mirrorStream(ctx, src, it.key, part); !same || err != nil {
			large.stale = true
			return err
		}
	}
	var extends []byte
	for r := a.newReader(src, it, part); it.kind != kindStream && !r.ended; {
		piece, err := r.next(ctx)
		if err != nil {
			return err
		}
		if piece.extends = extends; len(piece.commands) > 0 {
			extends = part
		}
		if err := to.commit(ctx, piece); err != nil {
			return err
		}
		if err := a.keepUpWithAll(ctx); err != nil || large.stale {
			return err
		}
	}
	err := src.finish(ctx, it.key, cmd("RENAME", part, it.key))
	large.extensible = err == nil && it.kind == kindStream
	return err
}

// finish gives a copy its expiry, after some last commands.
func (src *source) finish(ctx context.Context, key []byte, last ...pool.Request) error {
	to, asked := src.leaves(key), time.Now()
	replies, err := src.ask(ctx, src.askExpiry(key))
	if err != nil {
		return err
	}
	return to.commit(ctx, write{commands: append(last, setExpiry(key, src.expiry(replies[0], asked, to.skewFrom(&src.process))))})
}

// updateStreams follows copyChanges, and settles which large keys are current.
func (a *Attempt) updateStreams(ctx context.Context) error {
	return a.eachStale(func(src *source, key []byte, large *largeKey) error {
		if large.current = false; !large.extensible {
			return nil
		}
		large.stale = false
		same, err := a.mirrorStream(ctx, src, key, key)
		if err == nil && same {
			err = src.finish(ctx, key)
		}
		if large.current = err == nil && same; !large.current {
			large.stale, large.extensible = true, false
		}
		if changedUnderway(err) {
			return nil
		}
		return err
	})
}
