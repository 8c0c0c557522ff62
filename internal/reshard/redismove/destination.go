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
	"github.com/gomodule/redigo/redis"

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
	freeingPause, freeingPatience = 20 * time.Millisecond, 10 * time.Second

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
	node     *diff.Node
	token    string
	entitled func() error // as in move.Work
	// neighbours are the sources that are other databases of its process.
	neighbours []*feed

	mu sync.Mutex
	server
	process
	evictedBefore int64
}

// A write is commands that run as one transaction.
type write struct {
	commands []command
	// size is the memory that they add. They need it twice more on their way in.
	size int64
	// reserve is further memory that they add.
	reserve int64
	// extends, if set, is a key that has to be there.
	extends []byte
}

func (w *write) add(commands ...command) { w.commands = append(w.commands, commands...) }

func (d *destination) open(ctx context.Context) error {
	d.token = rand.Text()
	asked := time.Now()
	state, err := d.do(ctx, "INFO")
	if err == nil {
		err = d.blame(d.observe(state, asked))
	}
	if err == nil {
		err = d.blame(d.fits(0))
	}
	if err == nil {
		d.evictedBefore = d.info.number("evicted_keys")
		_, err = d.ask(ctx, cmd("SET", fenceKey, d.token), cmd("UNLINK", deletionKey))
	}
	return err
}

func (d *destination) mayEvict() bool {
	return d.place.Pool.Reshard.WhenFull == routing.WhenFullEvict && d.info["maxmemory_policy"] != "noeviction"
}

func (d *destination) limited() bool { return d.info.number("maxmemory") > 0 && !d.mayEvict() }

// fits goes by the newest INFO.
func (d *destination) fits(size int64) error {
	free := d.info.number("maxmemory") - d.info.number("used_memory") + d.info.number("mem_not_counted_for_evict")
	switch {
	case !d.limited() || size+headroom <= free:
		return nil
	case d.info.number("lazyfree_pending_objects") > 0:
		return errFreeing
	}
	return fmt.Errorf("%w: it has no room: %s is free and the move needs %s; %s", move.ErrImpossible,
		humanize.IBytes(uint64(max(free, 0))), humanize.IBytes(uint64(size+headroom)), roomAdvice)
}

// inspect fails unless the server has all that it was given, and room for size more.
func (d *destination) inspect(conn redis.Conn, size int64, first ...command) (replies []any, err error) {
	for deadline := time.Now().Add(freeingPatience); ; time.Sleep(freeingPause) {
		asked := time.Now()
		if replies, err = pipeline(conn, append(first, cmd("GET", fenceKey), cmd("INFO"))...); err != nil {
			return nil, err
		}
		if err := d.observe(replies[len(first)+1], asked); err != nil {
			return nil, err
		}
		if d.info.number("evicted_keys") != d.evictedBefore && !d.mayEvict() {
			return nil, fmt.Errorf("%w: it has no room, and has evicted keys during the move; %s", move.ErrImpossible, roomAdvice)
		}
		if replies[len(first)] == nil && d.mayEvict() {
			return replies, d.rearm(conn)
		} else if token, _ := redis.String(replies[len(first)], nil); token != d.token {
			return nil, errFenceLost
		}
		if err := d.fits(size); !errors.Is(err, errFreeing) || time.Now().After(deadline) {
			return replies, err
		}
	}
}

// rearm replaces a fence that may have been evicted, which is as safe as opening.
// A write that has watched the old one fails.
func (d *destination) rearm(conn redis.Conn) error {
	if _, err := conn.Do("SET", fenceKey, d.token, "NX"); err != nil {
		return err
	}
	return d.entitled()
}

func (d *destination) check(ctx context.Context, size int64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.use(ctx, func(conn redis.Conn) error {
		_, err := d.inspect(conn, size)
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
	return d.use(ctx, func(conn redis.Conn) error {
		for range maxWriteTries {
			if ran, err := d.try(conn, w); ran || err != nil {
				return err
			}
		}
		return errFenceLost
	})
}

// try reports false if a key that it watched has changed.
func (d *destination) try(conn redis.Conn, w write) (ran bool, err error) {
	guards := []command{cmd("WATCH", fenceKey)}
	if w.extends != nil {
		guards = []command{cmd("WATCH", fenceKey, w.extends), cmd("EXISTS", w.extends)}
	}
	replies, err := d.inspect(conn, 3*w.size+w.reserve, guards...)
	switch {
	case err != nil:
		return false, err
	case w.extends != nil && replies[1] == int64(0):
		return false, errEvicted
	}
	if replies, err = pipeline(conn, slices.Concat([]command{cmd("MULTI")}, w.commands, []command{cmd("EXEC")})...); err != nil {
		return false, explainHangUp(err, w.size)
	}
	results, ran := replies[len(replies)-1].([]any)
	return ran, firstError(results)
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
	return cmp.Or(d.commit(ctx, write{commands: []command{cmd("UNLINK", partKey)}}), d.Scan(ctx, func(keys [][]byte) error {
		if keys = slices.DeleteFunc(keys, func(key []byte) bool { return !arrives(key) }); len(keys) == 0 {
			return nil
		}
		return d.commit(ctx, write{commands: []command{cmd("UNLINK").with(keys)}})
	}))
}

func (d *destination) skewFrom(source *process) int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return skew(source, &d.process)
}
