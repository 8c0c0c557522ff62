package invalidator

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

// While deletes fail, the log is read on for the sake of the servers that work, until
// so many keys, bytes or transactions wait.
const (
	maxOwed      = 100_000
	maxOwedBytes = 16 << 20
)

// A deleter does the work of one session's queue.
type deleter[M any] struct {
	*follower[M]
	session change.Session[M]
	proxy   *target

	owed   [][]byte  // keys whose deletes failed
	ended  []M       // transactions that are not confirmed because of them
	oldest time.Time // when the first of them committed
}

func (d *deleter[M]) run(ctx context.Context, queue *change.Queue[M]) error {
	d.proxy = &target{spec: d.config.Target}
	defer d.proxy.close()
	var retry <-chan time.Time
	for pause := firstPause; ; {
		more := queue.Filled()
		if len(d.owed) > 0 && (max(len(d.owed), len(d.ended)) >= maxOwed || change.Size(d.owed) >= maxOwedBytes) {
			more = nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-more:
			if err := d.take(ctx, queue.Take()); err != nil {
				return err
			}
		case <-retry:
			keys := d.owed
			d.owed, retry, pause = nil, nil, min(2*pause, tick)
			d.delete(ctx, keys)
		}
		if len(d.owed) > 0 {
			if retry == nil {
				retry = time.After(pause)
			}
			continue
		}
		if err := d.session.Confirm(d.ended); err != nil {
			return err
		}
		d.status.caughtUp(d.oldest)
		d.ended, d.oldest, pause = d.ended[:0], time.Time{}, firstPause
	}
}

func (d *deleter[M]) take(ctx context.Context, batch change.Batch[M]) error {
	d.status.rows.Add(int64(batch.Rows))
	if len(batch.Causes) > 0 {
		if d.oldest.IsZero() {
			d.oldest = batch.Oldest
			d.status.behind(d.oldest)
		}
		if err := d.session.AwaitVisible(ctx, batch.Causes); err != nil {
			return err
		}
	}
	all := len(batch.Keys)
	keys := slices.DeleteFunc(batch.Keys, func(key []byte) bool { return !d.proxy.takes(key) })
	d.status.skip(all - len(keys))
	d.delete(ctx, keys)
	if err := d.settle(ctx, batch.Gaps); err != nil {
		return err
	}
	d.ended = append(d.ended, batch.Ended...)
	return nil
}

func (d *deleter[M]) delete(ctx context.Context, keys [][]byte) {
	left, err := d.proxy.delete(ctx, keys)
	d.owed = append(d.owed, left...)
	if ctx.Err() == nil {
		d.status.deleted(len(keys)-len(left), len(left), err)
	}
}

// settle closes the gaps that it can, and records the rest before the position passes them.
func (d *deleter[M]) settle(ctx context.Context, gaps change.Gaps) error {
	for _, table := range d.config.tables {
		if gap, found := gaps[table.String()]; found && d.close(ctx, d.proxy, table, gap) {
			delete(gaps, table.String())
		}
	}
	if len(gaps) == 0 {
		return nil
	}
	all, err := d.session.Gaps(ctx, func(all change.Gaps) { maps.Copy(all, gaps) })
	if err == nil {
		d.status.added(all)
	}
	return err
}
