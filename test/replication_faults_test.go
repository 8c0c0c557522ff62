package e2e

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestALoneProxyOutlivesAZoneAndItsOwnRestart(t *testing.T) {
	t.Parallel()
	b := newLoneZoneBed(t, nil, twoZones, "hot_keys: {pinned: [busy0, k0]}")
	keys := reshardKeys("k", 40)
	b.setAll(0, keys, "old")

	verify := b.startLoad(reshardKeys("busy", 8))
	b.servers["b1"].Pause()
	b.servers["b2"].Kill()
	b.setAll(0, keys, "new")
	verify()

	b.proxies[0].Kill()
	b.servers["b1"].Resume()
	b.proxies[0].Restart()
	b.wantAll(keys, "new")
	b.servers["b2"].Restart()
	b.awaitShort(false)
	b.wantStored(keys, "new")
}

// No request can last as long as this pool's timeout, or the test would give up first.
func TestWritesNeedNotWaitOutTheTimeoutOfAHungReplica(t *testing.T) {
	t.Parallel()
	b := newLoneZoneBed(t, nil, []string{"a1", "b1"}, "timeout: "+(2*testbed.Patience).String())
	key := b.keyOwnedBy("a1", "k")
	b.setAll(0, []string{key}, "old")
	b.servers["b1"].Pause()
	b.setAll(0, []string{key}, "new")
	b.wantAll([]string{key}, "new")
}
