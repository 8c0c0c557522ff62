package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// patientPool keeps a loaded machine from sending a read to another zone.
var patientPool = "timeout: " + testbed.Patience.String()

func TestReplicatedPoolServesEveryCommandFromEveryZone(t *testing.T) {
	b := newZoneBed(t, 2, twoZones, patientPool)
	keys := reshardKeys("k", 50)

	t.Run("keys are on their holders, and reads stay in their zone", func(t *testing.T) {
		b.T = t
		b.setAll(0, keys, "v")
		b.wantStored(keys, "v")
		b.wantAll(keys, "v")
		b.dial(1).Do("gets " + strings.Join(keys, " "))
		for i, want := range []float64{50, 100} {
			p := b.proxies[i]
			if local, all := p.Metric("cacheproxy_replica_reads_total", "local=true"), p.Metric("cacheproxy_replica_reads_total"); local != want || all != want {
				t.Errorf("proxy %d made %v reads, %v of them in its zone; want %v of each", i, all, local, want)
			}
		}
	})

	t.Run("each write reaches both zones", func(t *testing.T) {
		b.T = t
		for _, key := range []string{b.keyOwnedBy("a1", "w"), b.keyOwnedBy("b1", "w")} {
			for i, step := range []struct{ request, reply, value string }{
				{"add K 0 0 1\r\n5", "STORED", "5"},
				{"add K 0 0 1\r\n9", "NOT_STORED", "5"},
				{"incr K 2", "7", "7"},
				{"append K 0 0 1\r\n0", "STORED", "70"},
				{"ma K MD v", "VA 2\r\n69", "69"},
				{"replace K 0 0 1\r\nr", "STORED", "r"},
				{"ms K 1 MP\r\np", "HD", "pr"},
				{"mg K s", "HD s2", "pr"},
				{"touch K -1", "TOUCHED", ""},
				{"incr K 1", "NOT_FOUND", ""},
				{"ms K 1 T100\r\nm", "HD", "m"},
				{"md K", "HD", ""},
				{"set K 0 0 1\r\ns", "STORED", "s"},
				{"delete K", "DELETED", ""},
				{"set K 0 0 1\r\nf", "STORED", "f"},
				{"flush_all", "OK", ""},
			} {
				if reply := b.dial(i % 2).Do(strings.Replace(step.request, "K", key, 1)); reply != step.reply {
					t.Fatalf("%q gave %q, want %q", step.request, reply, step.reply)
				}
				b.wantAll([]string{key}, step.value)
			}
		}
	})

	t.Run("a token from a follower is as good as the primary's, once", func(t *testing.T) {
		b.T = t
		key, near, far := b.keyOwnedBy("a1", "t"), b.dial(0), b.dial(1)
		token := func(c *testbed.MemcachedConn) string { return strings.Fields(c.Do("gets " + key))[4] }
		cas := func(c *testbed.MemcachedConn, token, want string) {
			t.Helper()
			if reply := c.Do("cas "+key+" 0 0 1 "+token, "c"); reply != want {
				t.Fatalf("cas gave %q, want %q", reply, want)
			}
		}
		near.Set(key, "c")
		first := token(far)
		near.Do("add "+key+" 0 0 1", "x")
		cas(near, "1", "EXISTS")
		cas(near, first, "STORED")
		cas(far, first, "EXISTS") // though the value is the same
		cas(far, token(near), "STORED")
	})

	t.Run("cas loops in two zones lose no update", func(t *testing.T) {
		b.T = t
		const loops, each = 4, 25
		b.dial(0).Set("counter", "0")
		var running sync.WaitGroup
		for i := range loops {
			client := memcache.New(b.proxies[i%2].Addr("main"))
			client.Timeout = testbed.Patience
			running.Go(func() {
				for done := 0; done < each; {
					item, err := client.Get("counter")
					if err != nil {
						t.Error(err)
						return
					}
					n, _ := strconv.Atoi(string(item.Value))
					if item.Value = []byte(strconv.Itoa(n + 1)); client.CompareAndSwap(item) == nil {
						done++
					}
				}
			})
		}
		running.Wait()
		b.wantAll([]string{"counter"}, fmt.Sprint(loops*each))
	})

	t.Run("a new TTL reaches the follower", func(t *testing.T) {
		b.T = t
		key, c := b.keyOwnedBy("a1", "ttl"), b.dial(1)
		for _, request := range []string{"touch K 1000", "gat 1000 K", "gats 1000 K", "mg K T1000"} {
			wantMeta(t, c, "STORED", "set "+key+" 7 0 1", "v")
			c.Do(strings.Replace(request, "K", key, 1))
			b.wantStored([]string{key}, "v")
		}
	})

	t.Run("a read puts back what a follower has evicted", func(t *testing.T) {
		b.T = t
		key := b.keyOwnedBy("a1", "e")
		b.setAll(0, []string{key}, "v")
		b.direct(b.holders(key)[1]).Do("delete " + key)
		b.wantAll([]string{key}, "v")
		b.proxies[1].AwaitMetric(1, "cacheproxy_replica_repairs_total")
		b.wantStored([]string{key}, "v")
	})

	t.Run("a miss in one zone waits for the lease of the other", func(t *testing.T) {
		b.T = t
		b.await(b.put(2, twoZones, patientPool, "stampede: {lease: 10s}"))
		loader, waiter := b.dial(0), b.dial(1)
		wantMeta(t, loader, "END", "get cold")
		waiter.Send("get cold\r\n")
		b.proxies[1].AwaitMetric(1, leaseWaiting)
		loader.Set("cold", "v")
		waiter.Expect("VALUE cold 0 1\r\nv\r\nEND\r\n")
	})
}

func TestReplicatedPoolOutlivesAZoneAndHeals(t *testing.T) {
	b := newZoneBed(t, 2, twoZones)
	keys := reshardKeys("k", 60)
	kept, changed, deleted := keys[:20], keys[20:40], keys[40:]
	b.setAll(0, keys, "old")

	b.servers["a1"].Kill()
	b.servers["a2"].Pause()
	b.wantAll(keys, "old")
	b.setAll(0, changed, "new")
	for _, key := range deleted {
		if reply := b.dial(1).Do("delete " + key); reply != "DELETED" {
			t.Fatalf("delete gave %q", reply)
		}
	}
	b.awaitShort(true)

	b.servers["a1"].Restart()
	b.servers["a2"].Resume()
	b.wantAll(changed, "new")
	b.awaitShort(false)
	b.wantStored(kept, "old")
	b.wantStored(changed, "new")

	// A restart is noticed however quick, and before an empty primary can lose a counter.
	counter := b.keyOwnedBy("b1", "n")
	b.setAll(0, []string{counter}, "41")
	b.servers["b1"].Restart()
	testbed.Eventually(t, "an increment", func() bool {
		reply := b.dial(1).Do("incr " + counter + " 1")
		if reply != "42" && !strings.Contains(reply, "was not sent") {
			t.Fatalf("incr gave %q", reply)
		}
		return reply == "42"
	})
	b.awaitShort(false)
	b.wantStored(kept, "old")
	b.wantAll(deleted, "")
}

func TestReplicationIsEditedUnderTraffic(t *testing.T) {
	b := newZoneBed(t, 1, twoZones[:2], patientPool)
	keys := reshardKeys("k", 50)
	b.setAll(0, keys, "0")
	three := append([]string{"c1"}, twoZones...)
	for round, edit := range []struct {
		factor int
		names  []string
	}{{2, twoZones}, {3, three}, {2, three}, {1, twoZones[2:]}} {
		revision, value := b.put(edit.factor, edit.names, patientPool), fmt.Sprint(round+1)
		b.setAll(round%2, keys[:25], value)
		b.wantAll(keys[:25], value)
		b.await(revision)
		b.wantStored(keys[:25], value)
		b.wantStored(keys[25:], "0")
	}
}
