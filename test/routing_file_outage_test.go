package e2e

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestAPausedProxyStopsDivertingOnceAnotherHasEndedTheOutage(t *testing.T) {
	b := newStoreBed(t, protocol.Redis)
	relay := testbed.StartRelay(t, b.servers[0].Addr)
	pool := b.pool(0, 1).With("failover: {to: next, ttl: 1h, on_lost_track: flush}")
	config := testbed.ProxyConfig{Routing: strings.Replace(testbed.Routing(pool), b.servers[0].Addr, relay.Addr, 1)}
	paused := testbed.StartProxy(t, config)
	relay.Cut()
	testbed.Eventually(t, "writes to be diverted", func() bool { return b.each(paused.Addr("main"), "old")["ok"] == keyCount })
	paused.Pause()
	relay.Heal()
	other := testbed.StartProxy(t, config)
	testbed.Eventually(t, "the server to return", func() bool { return strings.Contains(other.StatusText(), `"outages": []`) })
	b.write(other, "new")
	paused.Resume()
	b.awaitOnly("new", paused)
}
