package e2e

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestReplicatedPoolAnswersAsOneServerDoes(t *testing.T) {
	t.Parallel()
	b, direct := newLoneZoneBed(t, nil, twoZones, patientPool), testbed.Memcached(t).Addr
	twins := memcachedTwins{t: t, direct: direct, proxy: b.proxies[0].Addr("main"), newParser: hasNewParser(t, direct)}
	// Only a primary knows that a client is refreshing a good value. And memcached
	// echoes a binary key raw if an mg made the item, where the proxy encodes it.
	ways := []string{" Z", ""}
	for _, key := range []string{"b 1", "b\x002", "b\xff"} {
		ways = append(ways, " k"+key, " k"+encodeKey(key)+" b")
	}
	ownWays := strings.NewReplacer(ways...)
	random := rand.New(rand.NewPCG(5, 6))
	for _, request := range []func(*rand.Rand) string{randomMemcachedRequest, randomMetaRequest} {
		for range 40 {
			var script string
			for range 10 {
				script += twins.draw(random, request)
			}
			if twins.disputed(script) {
				continue
			}
			play := func(addr string) string {
				return metaOwnNumbers.ReplaceAllString(ownWays.Replace(twins.play(addr, script, 0)), "$1#")
			}
			if got, want := play(twins.proxy), play(twins.direct); got != want {
				t.Fatalf("script %q:\n    proxy %q\nmemcached %q", script, got, want)
			}
		}
	}
}

func TestReplicatedPoolWithAnOddFollower(t *testing.T) {
	t.Parallel()
	small := testbed.Memcached(t, "-I", "512k")
	b := newLoneZoneBed(t, map[string]*testbed.Server{"b1": small}, []string{"a1", "b1"}, patientPool)
	c, follower := b.dial(0), b.direct("b1")

	t.Run("that has a stale item from its time as a primary", func(t *testing.T) {
		key := b.keyOwnedBy("a1", "stale")
		c.Set(key, "old")
		wantMeta(t, follower, "HD", "md "+key+" I")
		c.Set(key, "new")
		wantMeta(t, c, "VA 3\r\nnew", "mg "+key+" v")
	})

	t.Run("that has a placeholder", func(t *testing.T) {
		key := b.keyOwnedBy("a1", "placeholder")
		wantMeta(t, follower, "HD", fmt.Sprintf("ms %s 0 F%d", key, uint32(0xcac4e9f1)), "")
		for request, miss := range map[string]string{"get K": "END", "gets K K": "END", "mg K": "EN", "mg K v k O1": "EN kK O1", "me K": "EN"} {
			wantMeta(t, c, strings.ReplaceAll(miss, "K", key), strings.ReplaceAll(request, "K", key))
		}
		wantMeta(t, c, "STORED", "add "+key+" 0 0 0", "")
		wantMeta(t, c, "VA 0\r\n", "mg "+key+" v")
	})

	t.Run("that was not told that a key is binary", func(t *testing.T) {
		key := encodeKey(b.keyOwnedBy("a1", "\xff"))
		wantMeta(t, c, "HD", "ms "+key+" 1 b", "v")
		wantMeta(t, c, "VA 1 k"+key+" b s1\r\nv", "mg "+key+" b k s v")
	})

	t.Run("that has no room for a value", func(t *testing.T) {
		key, large := b.keyOwnedBy("a1", "large"), strings.Repeat("v", 600<<10)
		for _, value := range []string{"small", large, "small again"} {
			c.Set(key, value)
			if got, _ := c.Get(key); got != value {
				t.Fatalf("read %.20q, want %.20q", got, value)
			}
		}
	})

	t.Run("and what it cannot replicate is refused", func(t *testing.T) {
		wantPrefix(t, c.Do(fmt.Sprintf("set k %d 0 0", uint32(0xcac4e9f1)), ""), "CLIENT_ERROR a replicated pool reserves")
		wantPrefix(t, c.Do("ms k 0 E7", ""), "CLIENT_ERROR a replicated pool does not take the flag E")
		wantPrefix(t, c.Do("flush_all 10"), "SERVER_ERROR flush_all is refused: a replicated pool takes no delay")
	})
}
