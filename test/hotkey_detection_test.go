package e2e

import (
	"encoding/json"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/admin"
	"github.com/cacheproxy/cacheproxy/internal/testbed"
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

	stop()
	start = time.Now()
	d.awaitNone(proxies[1])
	t.Log("gone after", time.Since(start))
}
