package redismove

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

const (
	// keyOverhead is for a key's slots in the server's tables, which MEMORY USAGE leaves out.
	keyOverhead = 32
	// headroom is for the buffers of the sweep's own connection.
	headroom = 128 << 10
	// A destination that is still freeing deleted keys gets so long to make room.
	freeingPause, freeingTimeout = 20 * time.Millisecond, 10 * time.Second

	// maxWriteTries is for a server that evicts the fence.
	maxWriteTries = 16

	roomAdvice = "raise its maxmemory, or set when_full: evict to let it evict"
)

var (
	errFenceLost = errors.New("it has lost its data, or another sweep is at work")
	errEvicted   = errors.New("it has evicted a key that was being copied")
	errFreeing   = errors.New("it is still freeing memory")
)

// A destination takes one write at a time, and only if it has room.
type destination struct {
	node          *diff.Node
	token         string
	checkAttached func() error // as in move.Work
	// colocated are the sources that are other databases of its process.
	colocated []*source

	mu sync.Mutex
	server
	process
	evictedBefore int64
}

// A write is commands that run as one transaction.
type write struct {
	commands []pool.Request
	// size is the memory that they add. They need it twice more on their way in.
	size int64
	// reserve is further memory that they add.
	reserve int64
	// extends, if set, is a key that has to be there.
	extends []byte
}

func (w *write) add(commands ...pool.Request) { w.commands = append(w.commands, commands...) }

func (d *destination) open(ctx context.Context) error {
	d.token = rand.Text()
	asked := time.Now()
	state, err := d.do(ctx, "INFO")
	if err == nil {
		err = d.blame(d.observe(state.Info(), asked))
	}
	if err == nil {
		err = d.blame(d.fits(0))
	}
	if err == nil {
		d.evictedBefore = d.info.Int("evicted_keys")
		_, err = d.ask(ctx, cmd("SET", fenceKey, d.token), cmd("UNLINK", deletionKey))
	}
	return err
}

func (d *destination) mayEvict() bool {
	return d.place.Pool.Reshard.WhenFull == routing.WhenFullEvict && d.info["maxmemory_policy"] != "noeviction"
}

func (d *destination) limited() bool { return d.info.Int("maxmemory") > 0 && !d.mayEvict() }

// fits goes by the newest INFO.
func (d *destination) fits(size int64) error {
	free := d.info.Int("maxmemory") - d.info.Int("used_memory") + d.info.Int("mem_not_counted_for_evict")
	switch {
	case !d.limited() || size+headroom <= free:
		return nil
	case d.info.Int("lazyfree_pending_objects") > 0:
		return errFreeing
	}
	return fmt.Errorf("%w: it has no room: %s is free and the move needs %s; %s", move.ErrImpossible,
		humanize.IBytes(uint64(max(free, 0))), humanize.IBytes(uint64(size+headroom)), roomAdvice)
}

// inspect fails unless the server has all that it was given, and room for size more.
func (d *destination) inspect(ctx context.Context, conn *pool.Conn, size int64, first ...pool.Request) (replies []resp.Value, err error) {
	for deadline := time.Now().Add(freeingTimeout); ; time.Sleep(freeingPause) {
		asked := time.Now()
		if replies, err = pipeline(ctx, conn, append(first, cmd("GET", fenceKey), cmd("INFO"))...); err != nil {
			return nil, err
		}
		if err := d.observe(replies[len(first)+1].Info(), asked); err != nil {
			return nil, err
		}
		if d.info.Int("evicted_keys") != d.evictedBefore && !d.mayEvict() {
			return nil, fmt.Errorf("%w: it has no room, and has evicted keys during the move; %s", move.ErrImpossible, roomAdvice)
		}
		if fence := replies[len(first)]; fence.IsNull() && d.mayEvict() {
			return replies, d.rearm(ctx, conn)
		} else if fence.Text() != d.token {
			return nil, errFenceLost
		}
		if err := d.fits(size); !errors.Is(err, errFreeing) || time.Now().After(deadline) {
			return replies, err
		}
	}
}

// rearm replaces a fence that may have been evicted, which is as safe as opening.
// A write that has watched the old one fails.
func (d *destination) rearm(ctx context.Context, conn *pool.Conn) error {
	if _, err := conn.Command(ctx, "SET", fenceKey, d.token, "NX"); err != nil {
		return err
	}
	return d.checkAttached()
}

func (d *destination) check(ctx context.Context, size int64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.use(ctx, func(conn *pool.Conn) error {
		_, err := d.inspect(ctx, conn, size)
		return err
	})
}

// commit is the only way in which an attempt changes a key.
func (d *destination) commit(ctx context.Context, w write) error {
	if len(w.commands) == 0 {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.use(ctx, func(conn *pool.Conn) error {
		for range maxWriteTries {
			if ran, err := d.try(ctx, conn, w); ran || err != nil {
				return err
			}
		}
		return errFenceLost
	})
}

// try reports false if a key that it watched has changed.
func (d *destination) try(ctx context.Context, conn *pool.Conn, w write) (ran bool, err error) {
	guards := []pool.Request{cmd("WATCH", fenceKey)}
	if w.extends != nil {
		guards = []pool.Request{cmd("WATCH", fenceKey, w.extends), cmd("EXISTS", w.extends)}
	}
	replies, err := d.inspect(ctx, conn, 3*w.size+w.reserve, guards...)
	switch {
	case err != nil:
		return false, err
	case w.extends != nil && replies[1].Int() == 0:
		return false, errEvicted
	}
	if replies, err = pipeline(ctx, conn, slices.Concat([]pool.Request{cmd("MULTI")}, w.commands, []pool.Request{cmd("EXEC")})...); err != nil {
		return false, explainHangUp(err, w.size)
	}
	results := replies[len(replies)-1]
	return !results.IsNull(), firstError(results.Items())
}

// explainHangUp is for Redis's way of refusing a request over its limits, which
// are at least 1 MiB.
func explainHangUp(err error, size int64) error {
	if size < 1<<20 || isReply(err, "") {
		return err
	}
	return fmt.Errorf("%w; a key of %s may be over its proto-max-bulk-len or client-query-buffer-limit", err, humanize.IBytes(uint64(size)))
}

// clear deletes the keys that arrives names, and a part that was left.
func (d *destination) clear(ctx context.Context, arrives func(key []byte) bool) error {
	return cmp.Or(d.commit(ctx, write{commands: []pool.Request{cmd("UNLINK", partKey)}}), d.Scan(ctx, func(keys [][]byte) error {
		if keys = slices.DeleteFunc(keys, func(key []byte) bool { return !arrives(key) }); len(keys) == 0 {
			return nil
		}
		return d.commit(ctx, write{commands: []pool.Request{cmd("UNLINK", keys)}})
	}))
}

func (d *destination) skewFrom(from *process) int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return skew(from, &d.process)
}
