package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// Hot keys are read and written throughout. A server hangs and returns while an
// edit waits for it. Then another hangs, is removed, and is added again with its
// old values.
func TestHotKeysFailoverAndReshardsOverlap(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		hot := slices.Concat(b.keysOf(0, 2), b.keysOf(1, 2), b.keysOf(2, 2))
		resting := slices.Concat(b.keysOf(0, 22)[2:], b.keysOf(1, 22)[2:])
		edit := func(servers int) int64 {
			pool := b.pool.With("timeout: 1s", "strays: delete", "failover: {to: gutter, ttl: 1h}",
				fmt.Sprintf("hot_keys: {mode: copy, copy_ttl: 10s, pinned: [%q, %q, %q]}", hot[0], hot[2], hot[4]))
			pool.Servers = pool.Servers[:servers]
			return b.etcd.PutRouting(testbed.Routing(pool, b.gutterPool))
		}
		b.etcd = testbed.Etcd(b)
		edit(3)
		load := history.NewLoad(b, protocol.Name(b.pool.Protocol), 1)
		for range 2 {
			b.join(testbed.ProxyConfig{Etcd: b.etcd.Addr, EtcdExtra: neverExpires})
		}
		addrs := []string{b.proxies[0].Addr("main"), b.proxies[1].Addr("main")}
		for _, key := range resting {
			load.Set(addrs[0], key, 0)
		}
		load.Start(history.Traffic{Keys: hot, Readers: 2, Writers: 1, ReadPause: 5 * time.Millisecond, WritePause: 15 * time.Millisecond, ReadsPerWrite: 5}, addrs...)

		growth := &historyBed{T: b.T, load: load, proxies: b.proxies}
		// fault hangs a server, makes an edit meanwhile, and lets only the hot keys miss.
		fault := func(server int, meanwhile func() (revision int64)) {
			began := load.Now()
			b.servers[server].Pause()
			for _, p := range b.proxies {
				p.AwaitMetric(1, "cacheproxy_server_state", "pool=main", fmt.Sprint("server=s", server), "state=diverted")
			}
			growth.awaitGrowth("cacheproxy_failover_diverted_requests_total", 100)
			revision := meanwhile()
			b.servers[server].Resume()
			awaitOverlapSettled(b, revision)
			for _, key := range hot {
				load.Record(history.Op{Kind: history.Loss, Key: key, Start: began, End: load.Now()})
			}
			growth.awaitCopiesInUse()
		}
		growth.awaitCopiesInUse()
		fault(0, func() int64 { return edit(2) })
		awaitOverlapSettled(b, edit(3))
		growth.awaitCopiesInUse()
		fault(2, func() int64 {
			revision := edit(2)
			awaitOverlapSettled(b, revision)
			return revision
		})
		awaitOverlapSettled(b, edit(3))
		growth.awaitCopiesInUse()

		load.Verify()
		for _, key := range resting {
			if got := b.users[1].read(key); !strings.HasPrefix(got, key+"=") {
				b.Errorf("%s, which was written once, is %s", key, got)
			}
		}
	})
}

func awaitOverlapSettled(b *outageBed, revision int64) {
	b.Helper()
	for _, p := range b.proxies {
		p.AwaitRevision(revision)
		testbed.Eventually(b, "the reshard to end", func() bool {
			_, status := p.Get("/v1/status")
			return !strings.Contains(status, `"phase"`)
		})
	}
}
