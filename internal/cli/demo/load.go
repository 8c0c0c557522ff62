package demo

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	loadKeys = 1000
	// At most 1,000 reads and 50 writes a second.
	loadBatch = 20
	loadPace  = 20 * time.Millisecond
)

// A load reads and writes memcached keys whose values count up, so it can tell a stale read.
type load struct {
	client pool.Client
	proxy  pool.Target

	mu           sync.Mutex
	acknowledged [loadKeys]int
	tally        tally
}

// A tally is what a load has seen over some time.
type tally struct {
	reads, misses, failedReads, stale int
	writes, failedWrites              int
	longestGap                        time.Duration // between two acknowledged writes
}

func (t *tally) add(more tally) {
	t.reads += more.reads
	t.misses += more.misses
	t.failedReads += more.failedReads
	t.stale += more.stale
	t.writes += more.writes
	t.failedWrites += more.failedWrites
	t.longestGap = max(t.longestGap, more.longestGap)
}

func newLoad(listener string) *load { return &load{proxy: target(protocol.Memcached, listener)} }

func loadKey(i int) string { return fmt.Sprint("demo:zone:", i) }

func setRequest(i, version int) pool.Request {
	return pool.Request{Wire: fmt.Appendf(nil, "set %s 0 600 8\r\n%08d\r\n", loadKey(i), version)}
}

// start stores every key, and then keeps the load up until stop is called.
func (l *load) start(ctx context.Context) (stop func(), err error) {
	var sets []pool.Request
	for i := range loadKeys {
		sets = append(sets, setRequest(i, 0))
	}
	if err := expect(ctx, &l.client, l.proxy, "STORED\r\n", sets...); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { l.read(ctx) })
	running.Go(func() { l.write(ctx) })
	return func() {
		cancel()
		running.Wait()
		l.client.Close()
	}, nil
}

// take returns the tally since the last call.
func (l *load) take() (t tally) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t, l.tally = l.tally, t
	return t
}

func (l *load) read(ctx context.Context) {
	for first, pace := 0, time.Tick(loadPace); ; first = (first + loadBatch) % loadKeys {
		<-pace
		l.mu.Lock()
		oldest := [loadBatch]int(l.acknowledged[first:])
		l.mu.Unlock()
		var gets []pool.Request
		for i := range loadBatch {
			key := loadKey(first + i)
			gets = append(gets, pool.Request{Wire: []byte("get " + key + "\r\n"), Shape: protocol.NamedItems, Keys: [][]byte{[]byte(key)}})
		}
		var replies [loadBatch][]byte // a read that failed has none
		_ = l.client.Use(ctx, l.proxy, func(conn *pool.Conn) error {
			return conn.Each(ctx, gets, func(i int, reply []byte, _ bool) { replies[i] = reply })
		})
		if ctx.Err() != nil {
			return
		}
		l.mu.Lock()
		for i, reply := range replies {
			l.tally.countRead(loadKey(first+i), string(reply), oldest[i])
		}
		l.mu.Unlock()
	}
}

// countRead takes the version that had been acknowledged before the read was sent.
func (t *tally) countRead(key, reply string, oldest int) {
	var version int
	_, err := fmt.Sscanf(reply, "VALUE "+key+" 0 8\r\n%d\r\nEND", &version)
	switch t.reads++; {
	case reply == "END\r\n":
		t.misses++
	case err != nil:
		t.failedReads++
	case version < oldest:
		t.stale++
	}
}

func (l *load) write(ctx context.Context) {
	var client pool.Client // so that no read waits behind a write
	defer client.Close()
	for version, last, pace := 1, time.Now(), time.Tick(loadPace); ; version++ {
		<-pace
		i := version % loadKeys
		err := expect(ctx, &client, l.proxy, "STORED\r\n", setRequest(i, version))
		if ctx.Err() != nil {
			return
		}
		l.mu.Lock()
		if l.tally.writes++; err != nil {
			l.tally.failedWrites++
		} else {
			l.acknowledged[i], l.tally.longestGap, last = version, max(l.tally.longestGap, time.Since(last)), time.Now()
		}
		l.mu.Unlock()
	}
}
