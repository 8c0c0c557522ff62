package e2e

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	copyViralKeys  = "mode: copy, min_rate: 5, pinned: [mortal]"
	copyPinnedKeys = "mode: copy, min_rate: 1000000000, pinned: [viral, mortal]"
	copyNoKeys     = "mode: detect, min_rate: 5"
)

var (
	viralTraffic  = history.Traffic{Keys: []string{"viral"}, Readers: 3, Writers: 1, ReadPause: 4 * time.Millisecond, WritePause: 30 * time.Millisecond, ReadsPerWrite: 20}
	mortalTraffic = history.Traffic{Keys: []string{"mortal", "viral"}, Readers: 1, ReadPause: 6 * time.Millisecond}
)

// A historyBed is a fleet over three servers, with a recorded load.
type historyBed struct {
	*testing.T
	etcd    *testbed.EtcdServer
	pool    testbed.Pool
	load    *history.Load
	proxies []*testbed.Proxy // the live ones, oldest first
}

// eachHistoryBed reaches each server at the address that via gives for it.
func eachHistoryBed(t *testing.T, via func(t *testing.T, addr string) string, test func(b *historyBed)) {
	t.Parallel()
	for _, name := range []protocol.Name{protocol.Redis, protocol.Memcached} {
		t.Run(string(name), func(t *testing.T) {
			t.Parallel()
			b := &historyBed{T: t, etcd: testbed.Etcd(t), pool: testbed.Pool{Name: "main", Protocol: string(name)}, load: history.NewLoad(t, name, 1)}
			for range 3 {
				b.pool.Servers = append(b.pool.Servers, via(t, testbed.Cache(t, name).Addr))
			}
			test(b)
		})
	}
}

func (b *historyBed) setHotKeys(policy string) {
	b.etcd.PutRouting(testbed.Routing(b.pool.With("hot_keys: {copy_ttl: 200ms, " + policy + "}")))
}

// join gives a proxy that will be killed a short lease. The others' outlast any
// stall of the machine, since a detached proxy is outside the promise.
func (b *historyBed) join(lease string) string {
	b.Helper()
	p := testbed.StartProxy(b, testbed.ProxyConfig{
		Etcd: b.etcd.Addr, EtcdExtra: lease, Listeners: []testbed.Listener{{Protocol: b.pool.Protocol, Pool: "main"}},
	})
	b.proxies = append(b.proxies, p)
	return p.Addr("main")
}

// awaitGrowth waits until a counter has grown by so much on every proxy.
func (b *historyBed) awaitGrowth(counter string, by float64) {
	b.Helper()
	var before []float64
	for _, p := range b.proxies {
		before = append(before, p.Metric(counter))
	}
	defer func() {
		if b.Failed() {
			_, keys := b.proxies[0].Get("/v1/hotkeys")
			b.Logf("after %d operations the hot keys are %s", b.load.Len(), keys)
		}
	}()
	for i, p := range b.proxies {
		testbed.Eventually(b, fmt.Sprintf("%s to grow on proxy %d", counter, i), func() bool { return p.Metric(counter) >= before[i]+by })
	}
}

// awaitCopiesInUse waits until every proxy has both read and cleared copies.
func (b *historyBed) awaitCopiesInUse() {
	b.Helper()
	b.awaitGrowth("cacheproxy_hotkey_invalidations_total", 6)
	b.awaitGrowth("cacheproxy_hotkey_copy_hits_total", 50)
}

func (b *historyBed) awaitNoCopies() {
	b.Helper()
	type hotKey struct{ Copies int }
	for _, p := range b.proxies {
		testbed.Eventually(b, "the copies to go", func() bool {
			var keys []hotKey
			if _, body := p.Get("/v1/hotkeys"); json.Unmarshal([]byte(body), &keys) != nil {
				b.Fatalf("/v1/hotkeys gave %q", body)
			}
			return !slices.ContainsFunc(keys, func(k hotKey) bool { return k.Copies > 0 })
		})
	}
}

func TestHotKeyHistoryIsNeverStale(t *testing.T) {
	eachHistoryBed(t, func(_ *testing.T, addr string) string { return addr }, func(b *historyBed) {
		b.setHotKeys(copyViralKeys)
		first, second := b.join(expiresSoon+", on_detach: refuse"), b.join(neverExpires)
		mortalGone := b.load.Set(second, "mortal", 4*time.Second)
		b.load.Start(viralTraffic, first, second)
		b.load.Start(mortalTraffic, first, second)
		b.awaitCopiesInUse()

		b.load.Start(viralTraffic, b.join(neverExpires))
		b.awaitCopiesInUse()
		testbed.Eventually(b, "the mortal key to expire", func() bool { return b.load.Now() > mortalGone+200*time.Millisecond })

		b.setHotKeys(copyNoKeys)
		b.awaitNoCopies()

		// The leader dies in the middle of a promotion, which another must finish.
		b.setHotKeys(copyPinnedKeys)
		b.proxies[0].Kill()
		b.proxies = b.proxies[1:]
		b.awaitCopiesInUse()

		b.setHotKeys(copyNoKeys)
		b.awaitNoCopies()

		b.load.Verify()
		for _, p := range b.proxies {
			if err := b.load.Err(p.Addr("main")); err != nil {
				b.Errorf("a request to a surviving proxy failed: %v", err)
			}
			b.Logf("%d operations in all; copies answered %v through %s", b.load.Len(), p.Metric("cacheproxy_hotkey_copy_hits_total"), p.Addr("main"))
		}
	})
}

func TestHotKeyHistoryShowsSwallowedInvalidations(t *testing.T) {
	eachHistoryBed(t, swallowInvalidations, func(b *historyBed) {
		b.setHotKeys(copyPinnedKeys)
		addrs := []string{b.join(neverExpires), b.join(neverExpires)}
		testbed.Eventually(b, "the checker to find a stale read", func() bool {
			b.load.Start(viralTraffic, addrs...)
			b.awaitCopiesInUse()
			return slices.ContainsFunc(history.Check(b.load.Finish()), func(v history.Violation) bool { return v.Anomaly == history.Stale })
		})
	})
}

// swallowInvalidations relays to a server, but turns each request to clear a copy
// on some other key.
func swallowInvalidations(t *testing.T, addr string) string {
	return testbed.Rewrite(t, addr, func(piece []byte) []byte { return invalidationOnWire.ReplaceAll(piece, []byte("${1}!")) })
}

var invalidationOnWire = regexp.MustCompile(`((?:DEL\r\n\$\d+\r\n|delete |md )` + protocol.ReservedPrefix + `).`)
