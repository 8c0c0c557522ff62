package e2e

import (
	"encoding/json"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A detectionBed is four Redis servers in the pool "main" and, for a fleet, an etcd.
type detectionBed struct {
	*fleetBed
	pool testbed.Pool
}

func newDetectionBed(t *testing.T) *detectionBed {
	d := &detectionBed{fleetBed: newFileBed(t)}
	d.pool = testbed.RedisPool("main", d.servers["a"].Addr, d.servers["b"].Addr, testbed.Redis(t).Addr, testbed.Redis(t).Addr)
	return d
}

func (d *detectionBed) fleet(size int, hotKeys string) (proxies []*testbed.Proxy) {
	d.etcd = testbed.Etcd(d)
	d.etcd.PutRouting(d.routing(hotKeys))
	for range size {
		proxies = append(proxies, d.join(neverExpires))
	}
	return proxies
}

func (d *detectionBed) routing(hotKeys string) string {
	return testbed.Routing(d.pool.With("hot_keys: " + hotKeys))
}

// drive sends a command so many times a second, catching up after a stall, and
// discards the replies.
func (d *detectionBed) drive(p *testbed.Proxy, rate float64, args ...string) (stop func()) {
	conn, command := testbed.Dial(d, p.Addr("main")), testbed.Command(args...)
	done := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() { _, _ = io.Copy(io.Discard, conn) })
	running.Go(func() {
		pace := time.NewTicker(20 * time.Millisecond)
		defer pace.Stop()
		for start, sent := time.Now(), 0; time.Since(start) < 2*testbed.Patience; {
			select {
			case <-done:
				return
			case <-pace.C:
			}
			due := int(time.Since(start).Seconds()*rate) - sent
			if _, err := io.WriteString(conn, strings.Repeat(command, due)); err != nil {
				return
			}
			sent += due
		}
	})
	stop = sync.OnceFunc(func() {
		close(done)
		_ = conn.Close()
		running.Wait()
	})
	d.Cleanup(stop)
	return stop
}

func (d *detectionBed) listed(p *testbed.Proxy) (keys []admin.HotKey) {
	d.Helper()
	_, body := p.Get("/v1/hotkeys")
	d.must(json.Unmarshal([]byte(body), &keys))
	return keys
}

// await returns a key's entry once it is listed and meets the condition.
func (d *detectionBed) await(p *testbed.Proxy, key, what string, condition func(admin.HotKey) bool) (found admin.HotKey) {
	d.Helper()
	testbed.Eventually(d, key+" to be "+what, func() bool {
		return slices.ContainsFunc(d.listed(p), func(k admin.HotKey) bool {
			found = k
			return k.Key == key && condition(k)
		})
	})
	return found
}

func (d *detectionBed) awaitCopies(p *testbed.Proxy, key string) admin.HotKey {
	d.Helper()
	return d.await(p, key, "copied", func(k admin.HotKey) bool { return k.Copies > 0 })
}

func (d *detectionBed) awaitNone(p *testbed.Proxy) {
	d.Helper()
	testbed.Eventually(d, "no hot keys", func() bool {
		_, body := p.Get("/v1/hotkeys")
		return body == "[]\n"
	})
}

func TestViralKeyIsCopiedUntilItCools(t *testing.T) {
	d := newDetectionBed(t)
	proxies := d.fleet(2, "{min_rate: 200}")
	d.awaitNone(proxies[0])

	start := time.Now()
	stop := d.drive(proxies[1], 1000, "GET", "viral")
	key := d.awaitCopies(proxies[0], "viral")
	t.Log("copied after", time.Since(start))
	if key.Pool != "main" || key.Copies != 3 || key.Rate < 100 {
		t.Errorf("got %+v, want 3 copies in main and a rate", key)
	}

	proxies[0].AwaitMetric(1, "cacheproxy_hotkeys", "pool=main")
	proxies[0].AwaitMetric(3, "cacheproxy_hotkey_copies", "pool=main")
	testbed.Eventually(t, "reads to spread", func() bool { return proxies[1].Metric("cacheproxy_load_skew") < 3 })

	stop()
	start = time.Now()
	d.awaitNone(proxies[1])
	t.Log("gone after", time.Since(start))
	proxies[0].AwaitMetric(1, "cacheproxy_hotkey_promotions_total", "pool=main")
	proxies[0].AwaitMetric(1, "cacheproxy_hotkey_demotions_total", "pool=main")
}

func TestKeySpreadThinlyIsFoundAndThenCostsNoEtcdWrites(t *testing.T) {
	d := newDetectionBed(t)
	proxies := d.fleet(3, "{min_rate: 400}")
	for _, p := range proxies {
		d.drive(p, 200, "GET", "thin")
		d.drive(p, 30, "GET", "tepid")
	}
	d.awaitCopies(proxies[0], "thin")

	revision, since := d.etcdRevision(), time.Now()
	testbed.Eventually(t, "3 s without a write to etcd", func() bool {
		if now := d.etcdRevision(); now != revision {
			revision, since = now, time.Now()
		}
		return time.Since(since) > 3*time.Second
	})
	for _, p := range proxies {
		if keys := d.listed(p); len(keys) != 1 || keys[0].Copies != 3 {
			t.Errorf("got %+v, want thin alone, with 3 copies", keys)
		}
	}
}

func TestKindsOfHotKey(t *testing.T) {
	d := newDetectionBed(t)
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: d.routing("{mode: copy, min_rate: 200}")})
	testbed.DialRedis(t, p.Addr("main")).Want("OK", "SET", "large", strings.Repeat("x", 200<<10))
	d.drive(p, 40, "GET", "large")
	d.drive(p, 400, "INCR", "counter")
	d.drive(p, 30, "SET", "rewritten", "v")
	d.drive(p, 1000, "GET", "rewritten")
	d.drive(p, 400, "GET", "\xff\x1b")

	d.awaitCopies(p, "large")
	d.await(p, "rewritten", "copied while written", func(k admin.HotKey) bool { return k.Copies == 3 && k.WriteRate > 0 })
	d.await(p, "counter", "write-hot", func(k admin.HotKey) bool { return k.WriteHot && k.Copies == 0 })
	if key := d.awaitCopies(p, `"\xff\x1b"`); string(key.KeyBase64) != "\xff\x1b" {
		t.Errorf("got %+v, want the key's bytes in key_base64", key)
	}
}

func TestHotKeyModesAndPins(t *testing.T) {
	d := newDetectionBed(t)
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: d.routing("{min_rate: 100}")})
	stop := d.drive(p, 500, "GET", "viral")
	if key := d.await(p, "viral", "listed", func(admin.HotKey) bool { return p.Status().Settled }); key.Copies != 0 {
		t.Errorf("got %+v, want no copies by default with a routing file", key)
	}
	if skew := p.Metric("cacheproxy_load_skew", "pool=main"); skew != 4 {
		t.Errorf("load skew is %v with one of 4 servers in use", skew)
	}
	p.SetRouting(d.routing("{min_rate: 100, mode: copy}"))
	d.awaitCopies(p, "viral")
	p.SetRouting(d.routing("{min_rate: 100, mode: off, pinned: [viral]}"))
	d.awaitNone(p)
	stop()

	p.SetRouting(testbed.Routing(
		testbed.RedisPool("main", d.pool.Servers[0]).With(`prefixes: {"feed:": feeds}`, "reshard: swap", "hot_keys: {pinned: ['feed:home']}"),
		testbed.RedisPool("feeds", d.pool.Servers[1:]...).With("hot_keys: {mode: copy}")))
	if key := d.awaitCopies(p, "feed:home"); key.Pool != "feeds" || key.Copies != 2 || !key.Pinned {
		t.Errorf("got %+v, want it pinned in feeds with 2 copies", key)
	}
}
