package redismove

import (
	"context"
	"time"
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
	extensible bool
	tries      int
	restless   bool
}

// eachStale works on one key at a time, so one partKey is enough.
func (a *attempt) eachStale(work func(f *feed, key []byte, large *largeKey) error) error {
	for _, f := range a.feeds {
		for _, key := range f.large.names() {
			if large := f.large.keys[string(key)]; large.stale {
				if err := work(f, key, large); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (a *attempt) copyLarge(ctx context.Context) error {
	return a.eachStale(func(f *feed, key []byte, large *largeKey) error {
		if large.extensible {
			return nil
		}
		// What was reported until now is no reason to stop halfway.
		if err := f.hear(ctx); err != nil {
			return err
		}
		items, err := f.describe(ctx, key)
		if err != nil {
			return err
		}
		if !a.isLarge(items[0]) {
			f.large.remove(key)
			return a.copyKeys(ctx, f, [][]byte{key})
		}
		large.kind, large.stale, large.current = items[0].kind, false, true
		large.tries++
		to := f.leaves(key)
		if err = to.commit(ctx, write{commands: []command{cmd("UNLINK", key, partKey)}}); err == nil {
			err = to.check(ctx, items[0].size)
		}
		if err == nil {
			err = a.copyPieces(ctx, f, items[0], large)
		}
		if changedUnderway(err) {
			large.stale, err = true, nil
		}
		return err
	})
}

func (a *attempt) copyPieces(ctx context.Context, f *feed, it item, large *largeKey) error {
	to, part := f.leaves(it.key), []byte(partKey)
	if it.kind == kindStream {
		if same, err := a.mirrorStream(ctx, f, it.key, part); !same || err != nil {
			large.stale = true
			return err
		}
	}
	var extends []byte
	for r := a.newReader(f, it, part); it.kind != kindStream && !r.ended; {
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
		if err := a.breathe(ctx); err != nil || large.stale {
			return err
		}
	}
	err := f.finish(ctx, it.key, cmd("RENAME", part, it.key))
	large.extensible = err == nil && it.kind == kindStream
	return err
}

// finish gives a copy its expiry, after some last commands.
func (f *feed) finish(ctx context.Context, key []byte, last ...command) error {
	to, asked := f.leaves(key), time.Now()
	replies, err := f.ask(ctx, f.askExpiry(key))
	if err != nil {
		return err
	}
	return to.commit(ctx, write{commands: append(last, setExpiry(key, f.expiry(replies[0], asked, to.skewFrom(&f.process))))})
}

// updateStreams follows copyChanges, and settles which large keys are current.
func (a *attempt) updateStreams(ctx context.Context) error {
	return a.eachStale(func(f *feed, key []byte, large *largeKey) error {
		if large.current = false; !large.extensible {
			return nil
		}
		large.stale = false
		same, err := a.mirrorStream(ctx, f, key, key)
		if err == nil && same {
			err = f.finish(ctx, key)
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
