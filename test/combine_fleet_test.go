package e2e

import (
	"bufio"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// counterCrowd is connections that all increment one key, in pipelines.
type counterCrowd struct {
	bed        *historyBed
	key        string
	conns      []*testbed.Conn
	increments [][]history.Increment // by connection
}

func (b *historyBed) newCounterCrowd(key string, addrs ...string) *counterCrowd {
	const connections = 32
	c := &counterCrowd{bed: b, key: key, increments: make([][]history.Increment, connections)}
	for i := range connections {
		c.conns = append(c.conns, testbed.Dial(b, addrs[i%len(addrs)]))
	}
	if b.pool.Protocol == string(protocol.Memcached) {
		testbed.DialMemcached(b, addrs[0]).Set(key, "0")
	}
	return c
}

// run returns the number of increments.
func (c *counterCrowd) run(pipelines int) int {
	const depth = 8
	var running sync.WaitGroup
	for client, conn := range c.conns {
		running.Go(func() {
			replies, wire := bufio.NewReader(conn), ""
			for i := range depth {
				if c.bed.pool.Protocol == string(protocol.Redis) {
					wire += testbed.Command("INCRBY", c.key, strconv.Itoa(i+1))
				} else {
					wire += fmt.Sprintf("incr %s %d\r\n", c.key, i+1)
				}
			}
			for range pipelines {
				start := c.bed.load.Now()
				_, _ = io.WriteString(conn, wire) // a failure shows in the replies
				for i := range depth {
					line, _ := replies.ReadString('\n')
					total, err := strconv.ParseInt(strings.Trim(line, ":\r\n"), 10, 64)
					if err != nil {
						c.bed.Errorf("an increment drew %q", line)
						return
					}
					own := &c.increments[client]
					*own = append(*own, history.Increment{Delta: int64(i + 1), Total: total, Start: start, End: c.bed.load.Now(), Client: client, Turn: len(*own)})
				}
			}
		})
	}
	running.Wait()
	return len(c.conns) * pipelines * depth
}

func (c *counterCrowd) verify() {
	var all []history.Increment
	for _, own := range c.increments {
		all = append(all, own...)
	}
	if err := history.CheckCounter(all); err != nil {
		c.bed.Errorf("%s: %v", c.key, err)
	}
}

// incrementsRun is by the servers' own counts.
func (b *historyBed) incrementsRun() (total int) {
	for _, addr := range b.pool.Servers {
		var counts, field string
		if b.pool.Protocol == string(protocol.Redis) {
			counts, field = testbed.DialRedis(b, addr).Do("INFO", "commandstats").Text, "cmdstat_incrby:calls="
		} else {
			counts, field = strings.Join(combineTalk{testbed.Dial(b, addr), protocol.Memcached}.run("", "stats"), ","), "STAT incr_hits "
		}
		_, counts, _ = strings.Cut(counts, field)
		counts, _, _ = strings.Cut(counts, ",")
		count, _ := strconv.Atoi(counts)
		total += count
	}
	return total
}

func TestCombinedHistoriesAreExact(t *testing.T) {
	eachHistoryBed(t, func(_ *testing.T, addr string) string { return addr }, func(b *historyBed) {
		b.pool = b.pool.With("timeout: 10s")
		b.setHotKeys("min_rate: 5, pinned: [copied, copied-counter]")
		addrs := []string{b.join(neverExpires), b.join(neverExpires)}

		// A pinned key's writes pass through the stage that clears its copies.
		for _, key := range []string{"counter", "copied-counter"} {
			crowd := b.newCounterCrowd(key, addrs...)
			for _, p := range b.proxies {
				p.UntilGrown(combinedRequests, 500, func() { crowd.run(2) })
			}
			before := b.incrementsRun()
			asked := crowd.run(10)
			if run := b.incrementsRun() - before; run == 0 || float64(run) > 0.2*float64(asked) {
				b.Errorf("%s: the owner ran %d commands for %d increments", key, run, asked)
			}
			crowd.verify()
		}

		keys := []string{"busy", "{busy}:too", "copied"}
		b.load.Start(history.Traffic{Keys: keys, Readers: 1, Writers: 3, Pipeline: 8, ReadPause: 4 * time.Millisecond, WritePause: 4 * time.Millisecond}, addrs...)
		b.awaitGrowth(combinedRequests, 500)
		b.load.Verify()
		for _, addr := range addrs {
			if err := b.load.Err(addr); err != nil {
				b.Error(err)
			}
		}
	})
}
