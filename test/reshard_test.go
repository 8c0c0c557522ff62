package e2e

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// loadPause is a background client's rest between requests. One that never rests
// takes the CPU from the work that the test waits for.
const loadPause = 2 * time.Millisecond

// A reshardBed is two proxies on the first three of five servers.
type reshardBed struct {
	*testing.T
	speaks  protocol.Name
	etcd    *testbed.EtcdServer
	servers []*testbed.Server
	proxies []*testbed.Proxy
}

func newReshardBed(t *testing.T, speaks protocol.Name) *reshardBed {
	t.Parallel()
	b := &reshardBed{T: t, speaks: speaks, etcd: testbed.Etcd(t)}
	for range 5 {
		b.servers = append(b.servers, testbed.Cache(t, speaks))
	}
	b.etcd.PutRouting(testbed.Routing(b.pool(3)))
	for range 2 {
		listeners := []testbed.Listener{{Protocol: string(speaks), Pool: "main"}}
		b.proxies = append(b.proxies, testbed.StartProxy(t, testbed.ProxyConfig{Etcd: b.etcd.Addr, EtcdExtra: neverExpires, Listeners: listeners}))
	}
	return b
}

func eachReshardBed(t *testing.T, test func(b *reshardBed)) {
	t.Parallel()
	for _, speaks := range []protocol.Name{protocol.Redis, protocol.Memcached} {
		t.Run(string(speaks), func(t *testing.T) { test(newReshardBed(t, speaks)) })
	}
}

// pool has the first n servers.
func (b *reshardBed) pool(n int, settings ...string) testbed.Pool {
	pool := testbed.Pool{Name: "main", Protocol: string(b.speaks), Settings: settings}
	for _, server := range b.servers[:n] {
		pool.Servers = append(pool.Servers, server.Addr)
	}
	return pool
}

func (b *reshardBed) put(pools ...testbed.Pool) int64 {
	return b.etcd.PutRouting(testbed.Routing(pools...))
}

func (b *reshardBed) await(revision int64) {
	b.Helper()
	for _, p := range b.proxies {
		p.AwaitRevision(revision)
	}
}

func (b *reshardBed) awaitRejection(cause string) {
	b.Helper()
	testbed.Eventually(b, "a rejection for "+cause, func() bool {
		status := b.proxies[1].Status()
		return status.Settled && strings.Contains(status.RoutingError, cause)
	})
}

func (b *reshardBed) awaitSweep() {
	b.Helper()
	testbed.Eventually(b, "keys to move", func() bool {
		const moved = "cacheproxy_reshard_keys_moved_total"
		return b.proxies[0].Metric(moved)+b.proxies[1].Metric(moved) > 0
	})
}

func (b *reshardBed) abandon() {
	b.Helper()
	order := plan.Encode(&plan.Order{ID: "1", Kind: plan.OrderAbandon})
	if _, err := b.etcd.Client.Put(b.Context(), testbed.Prefix+"/order", order); err != nil {
		b.Fatal(err)
	}
}

func (b *reshardBed) addr(proxy int) string { return b.proxies[proxy].Addr("main") }

func reshardKeys(prefix string, n int) (keys []string) {
	for i := range n {
		keys = append(keys, prefix+strconv.Itoa(i))
	}
	return keys
}

func (b *reshardBed) write(addr string, keys []string, value string) {
	b.Helper()
	c := testbed.Dial(b, addr)
	for batch := range slices.Chunk(keys, 500) {
		var requests, replies strings.Builder
		for _, key := range batch {
			if b.speaks == protocol.Redis {
				requests.WriteString(testbed.Command("SET", key, value))
				replies.WriteString("+OK\r\n")
			} else {
				fmt.Fprintf(&requests, "set %s 0 0 %d\r\n%s\r\n", key, len(value), value)
				replies.WriteString("STORED\r\n")
			}
		}
		c.Send(requests.String())
		c.Expect(replies.String())
	}
}

// read counts the keys that have each value, and misses under "".
func (b *reshardBed) read(addr string, keys []string) map[string]int {
	b.Helper()
	counts := map[string]int{}
	for batch := range slices.Chunk(keys, 1000) {
		if b.speaks == protocol.Redis {
			reply := testbed.DialRedis(b, addr).Do(append([]string{"MGET"}, batch...)...)
			if len(reply.Items) != len(batch) {
				b.Fatalf("MGET of %d keys at %s gave %.300s", len(batch), addr, reply)
			}
			for _, item := range reply.Items {
				counts[item.Text]++
			}
			continue
		}
		lines := strings.Split(testbed.DialMemcached(b, addr).Do("get "+strings.Join(batch, " ")), "\r\n")
		if last := lines[len(lines)-1]; last != "END" {
			b.Fatalf("get of %d keys at %s ended in %q", len(batch), addr, last)
		}
		for i := 1; i < len(lines); i += 2 {
			counts[lines[i]]++
		}
		counts[""] += len(batch) - len(lines)/2
	}
	return counts
}

func (b *reshardBed) want(addr string, keys []string, value string) {
	b.Helper()
	if counts := b.read(addr, keys); counts[value] != len(keys) {
		b.Fatalf("want %d keys with %q at %s, got %v", len(keys), value, addr, counts)
	}
}

// movingTo returns the keys that a pool puts on its last server.
func (b *reshardBed) movingTo(pool testbed.Pool, keys []string) []string {
	table, err := routing.Parse([]byte(testbed.Routing(pool)))
	if err != nil {
		b.Fatal(err)
	}
	return slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return table.Pools[0].Place([]byte(key)) != len(pool.Servers)-1 })
}

func TestReshardGrowsAndShrinksWithNoColdOrStaleKey(t *testing.T) {
	eachReshardBed(t, func(b *reshardBed) {
		keys := reshardKeys("k", 5000)
		b.write(b.addr(0), keys, "first")
		began := time.Now()
		b.await(b.put(b.pool(4)))
		b.Logf("growing took %v", time.Since(began))
		b.want(b.addr(1), keys, "first")
		moved := b.movingTo(b.pool(4), keys)
		b.want(b.servers[3].Addr, moved, "first")
		for _, server := range b.servers[:3] {
			b.want(server.Addr, moved, "")
		}

		b.write(b.addr(1), keys, "second")
		b.await(b.put(b.pool(3)))
		b.want(b.addr(0), keys, "second")
		b.want(b.servers[3].Addr, keys, "")

		// Under other names the same servers trade keys, and keep the rest.
		renamed := strings.ReplaceAll(testbed.Routing(b.pool(3)), "name: s", "name: other")
		b.await(b.etcd.PutRouting(renamed))
		b.want(b.addr(1), keys, "second")

		b.await(b.etcd.PutRouting(strings.ReplaceAll(testbed.Routing(b.pool(3, "strays: delete")), "127.0.0.1", "localhost")))
		b.want(b.addr(1), keys, "second")
	})
}

func TestReshardTenEditsUnderTraffic(t *testing.T) {
	eachReshardBed(t, func(b *reshardBed) {
		const pinned = "hot_keys: {pinned: [k0, k1, k2, k3, session:0, session:1]}"
		keys := slices.Concat(reshardKeys("k", 30), reshardKeys("session:", 10))
		load := history.NewLoad(b, b.speaks, 1)
		load.Start(history.Traffic{Keys: keys, Readers: 2, Writers: 2, ReadPause: 3 * time.Millisecond, WritePause: 6 * time.Millisecond}, b.addr(0), b.addr(1))
		sessions := testbed.Pool{Name: "sessions", Protocol: string(b.speaks), Servers: []string{b.servers[4].Addr, b.servers[0].Addr}}
		for _, edit := range []testbed.Pool{
			b.pool(4), b.pool(4, "placement: slots"), b.pool(2, "placement: slots"), b.pool(3, "placement: rendezvous"),
			b.pool(3, "placement: rendezvous", `prefixes: {"session:": sessions}`), b.pool(4, "placement: jump", `prefixes: {"session:": sessions}`),
			b.pool(4, "placement: ketama"), b.pool(1), b.pool(3, `hash_tag: "s:"`), b.pool(3),
		} {
			b.await(b.put(edit.With(pinned), sessions))
			enough := load.Len() + 50
			testbed.Eventually(b, "more traffic", func() bool { return load.Len() > enough })
		}
		load.Verify()
		for i := range b.proxies {
			if err := load.Err(b.addr(i)); err != nil {
				b.Errorf("a request failed: %v", err)
			}
		}
	})
}

func TestReshardKeepsCountersExactAndQueuesEdits(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	counters := reshardKeys("n", 200)
	b.write(b.addr(0), counters, "0")
	b.write(b.addr(0), reshardKeys("idle", 1000), "idle")
	var stop atomic.Bool
	var rounds atomic.Int64
	var clients sync.WaitGroup
	for i := range 4 {
		c := testbed.DialRedis(t, b.addr(i%2))
		clients.Go(func() {
			for !stop.Load() {
				for _, key := range counters {
					if reply, err := c.Try("INCR", key); err != nil || reply.IsError() {
						t.Errorf("INCR: %v, %v", reply, err)
						return
					}
					time.Sleep(loadPause)
				}
				rounds.Add(1)
			}
		})
	}
	finish := func() { stop.Store(true); clients.Wait() }
	defer finish()
	b.put(b.pool(5, "reshard_rate: 700"))
	b.awaitSweep()
	b.await(b.put(b.pool(2, "placement: slots")))
	finish()
	b.want(b.addr(0), counters, strconv.FormatInt(rounds.Load(), 10))
	b.want(b.addr(1), reshardKeys("idle", 1000), "idle")
}

func TestReshardSwapLeavesStraysThatAMoveMustDealWith(t *testing.T) {
	eachReshardBed(t, func(b *reshardBed) {
		keys := reshardKeys("k", 400)
		moved := b.movingTo(b.pool(4), keys)
		b.write(b.addr(0), keys, "old")
		b.await(b.put(b.pool(4, "reshard: swap")))
		b.want(b.addr(1), moved, "")
		b.write(b.addr(1), moved[:10], "new")

		b.await(b.put(b.pool(3, "reshard: swap")))
		b.want(b.addr(0), keys, "old")
		b.put(b.pool(4, "strays: refuse"))
		b.awaitRejection(`"s3" (` + b.servers[3].Addr + `) of pool "main" already holds 10 stray keys`)
		b.want(b.servers[3].Addr, moved[:10], "new")

		b.write(b.servers[3].Addr, []string{"unrelated"}, "kept")
		if len(b.movingTo(b.pool(4), []string{"unrelated"})) > 0 {
			b.Fatal("the key is not unrelated")
		}
		b.await(b.put(b.pool(4, "strays: delete")))
		b.want(b.addr(0), keys, "old")
		b.want(b.servers[3].Addr, []string{"unrelated"}, "kept")
	})
}

func TestReshardReplacesADeadServer(t *testing.T) {
	eachReshardBed(t, func(b *reshardBed) {
		keys := reshardKeys("k", 400)
		b.write(b.addr(0), keys, "v")
		lost := len(b.movingTo(b.pool(3), keys))
		b.servers[2].Kill()
		replaced := b.pool(2)
		replaced.Servers = append(replaced.Servers, b.servers[3].Addr)
		b.await(b.etcd.PutRouting(strings.Replace(testbed.Routing(replaced), "name: s2", "name: spare", 1)))
		if counts := b.read(b.addr(1), keys); counts[""] != lost || counts["v"] != len(keys)-lost {
			b.Fatalf("the dead server had %d of %d keys, but reads gave %v", lost, len(keys), counts)
		}
	})
}

func TestReshardThatIsAbandonedHalfwayTakesItsCopiesBack(t *testing.T) {
	eachReshardBed(t, func(b *reshardBed) {
		keys := reshardKeys("k", 2000)
		moving := b.movingTo(b.pool(4), keys)
		b.write(b.addr(0), keys, "old")
		b.write(b.servers[3].Addr, []string{"unrelated"}, "kept")
		b.put(b.pool(4, "reshard_rate: 100"))
		b.awaitSweep()
		b.write(b.addr(1), moving[:50], "new")
		b.abandon()
		b.awaitRejection("abandoned")
		b.want(b.addr(0), moving[:50], "new")
		b.want(b.addr(0), moving[50:], "old")
		b.want(b.servers[3].Addr, moving, "")
		b.want(b.servers[3].Addr, []string{"unrelated"}, "kept")
	})
}

func TestReshardMovesOnARoutingFileIfAsked(t *testing.T) {
	t.Parallel()
	b := &reshardBed{T: t, speaks: protocol.Redis, servers: []*testbed.Server{testbed.Redis(t), testbed.Redis(t)}}
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(b.pool(1))})
	keys := reshardKeys("k", 100)
	b.write(p.Addr("main"), keys, "v")
	p.SetRouting(testbed.Routing(b.pool(2, "reshard: move")))
	b.want(p.Addr("main"), keys, "v")
	b.want(b.servers[1].Addr, b.movingTo(b.pool(2), keys), "v")
}
