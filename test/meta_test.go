package e2e

import (
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"net"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/clients"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// metaOwnNumbers matches the CAS tokens and times, which differ by server, but not
// the t-1 of an item with no TTL.
var metaOwnNumbers = regexp.MustCompile(`( [ctl]| exp=-?| la=| cas=)\d+`)

// binaryKey would be two commands if it were ever sent as it is.
const binaryKey = "a b\r\nflush_all"

func encodeKey(key string) string { return base64.StdEncoding.EncodeToString([]byte(key)) }

func wantMeta(t *testing.T, c *testbed.MemcachedConn, want string, request ...string) {
	t.Helper()
	if got := c.Do(request...); got != want {
		t.Fatalf("%q: got %q, want %q", request, got, want)
	}
}

// randomMetaRequest writes one request, now and then a faulty one.
func randomMetaRequest(random *rand.Rand) string {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	flags := func(choices string) (chosen string) {
		for flag := range strings.FieldsSeq(choices) {
			if random.IntN(4) == 0 {
				chosen += " " + pick(strings.Split(flag, "|")...)
			}
		}
		if random.IntN(20) == 0 {
			chosen += pick(" Y", " v v", " Tsoon", " MZ", " Mlong", " Pproxy")
		}
		return chosen
	}
	key, encoded := fmt.Sprint("k", random.IntN(6)), ""
	if random.IntN(4) == 0 {
		key, encoded = encodeKey(pick("b 1", "b\x002", "b\xff")), " b"
	}
	const never = "C18446744073709551615"
	switch random.IntN(10) {
	case 0, 1, 2, 3:
		return "mg " + key + encoded + flags("v v|f k s c t q Oa|Obc N1000 T1000 R5000|R5") + "\r\n"
	case 4, 5, 6:
		value := pick("", "x", "EN\r\n", "500000", "mn")
		return fmt.Sprintf("ms %s %d%s%s\r\n%s\r\n", key, len(value), encoded, flags("k q Oa F7 T1000 ME|MA|MP|MR|MS "+never), value)
	case 7:
		return "md " + key + encoded + flags("k q Oa I I|"+never) + "\r\n"
	case 8:
		// memcached ignores q when it creates the counter, which the proxy cannot see.
		counter := "ma n" + key[1:2] + " N0 J500000"
		return counter + "\r\n" + counter + flags("k q Oa v t D7 MI|MD") + "\r\nma none" + flags("k q Oa") + "\r\n"
	}
	return pick("mn\r\n", "get k1 k2\r\n", "me none\r\n")
}

func TestMetaDifferential(t *testing.T) {
	t.Parallel()
	twins := startMemcachedTwins(t)
	compare := func(script string, cut int) {
		t.Helper()
		if twins.disputed(script) {
			return
		}
		want := metaOwnNumbers.ReplaceAllString(twins.play(twins.direct, script, 0), "$1#")
		if got := metaOwnNumbers.ReplaceAllString(twins.play(twins.proxy, script, cut), "$1#"); got != want {
			t.Fatalf("script %q cut at %d:\n    proxy %q\nmemcached %q", script, cut, got, want)
		}
	}
	binary := encodeKey(binaryKey)
	for _, script := range []string{
		// A lease, and then stale-while-revalidate.
		"md l q\r\nmg l v c N30\r\nmg l v c N30\r\nms l 1 T100\r\nx\r\nmg l v N30\r\n",
		"ms s 1\r\nx\r\nmd s I T30\r\nmg s v\r\nmg s v\r\nget s\r\nms s 1\r\ny\r\nmg s v\r\n",
		"ms r 1 T20\r\nx\r\nmg r v R30\r\nmg r v R30\r\n",

		"ms a 1 q\r\nx\r\nmg none v q O1\r\nmg a v q k O2\r\nmd a q\r\nmd a q\r\nmn\r\n",
		"ms a 1\r\nx\r\nmg a\r\nmg a q\r\nmg none\r\nmg none k O1 s\r\nme a\r\nme none\r\n",
		"ms " + binary + " 1 b k\r\nx\r\nmg " + binary + " b k v\r\nmg " + binary + " k b\r\nmd " + binary + " b k\r\n",
		"ms " + binary + " 1 b\r\nx\r\nmg " + binary + " b s v k O1 f\r\nmd " + binary + " b\r\n",
		// Not among the random faults, since memcached may create an item before it objects.
		strings.ReplaceAll("mg a LONG\r\nms a 1 LONG\r\nx\r\nmd a LONG\r\n", "LONG", "O"+strings.Repeat("o", 32)),
		"ms " + encodeKey("text") + " 1 b\r\nx\r\nget text\r\n",
		"mg\r\nms\r\nmd\r\nma\r\nme\r\nms a\r\nms a x\r\nmg !!!! b\r\nmn x\r\n",
		"ms a 1\r\nabc\r\nmn\r\n",
		"ms a 1\r\nx\r\nma a\r\nma a q\r\nmn\r\n",
	} {
		for cut := 0; cut < len(script); cut += 3 {
			compare(script, cut)
		}
	}
	compare(fmt.Sprintf("ms big 1\r\nx\r\nms big %d\r\n%s\r\nmg big s\r\n", 1<<20+1, strings.Repeat("v", 1<<20+1)), 0)
	random := rand.New(rand.NewPCG(3, 4))
	for range 300 {
		var script string
		for range 6 {
			script += twins.draw(random, randomMetaRequest)
		}
		compare(script, random.IntN(len(script)))
	}
}

func TestStockMemccapable(t *testing.T) {
	t.Parallel()
	clients.OnMemcached(t, func(t *testing.T, addr string) {
		host, port, _ := net.SplitHostPort(addr)
		out, err := exec.CommandContext(t.Context(), "memccapable", "-h", host, "-p", port, "-t", "30").CombinedOutput()
		passed := strings.Count(string(out), "[pass]")
		if passed == 52 && hasNewParser(t, addr) {
			return // such a server itself fails two, since it ignores a delete's surplus words
		}
		if err != nil || passed != 54 {
			t.Errorf("passed %d of 54 (%v):\n%s", passed, err, out)
		}
	}, "flush")
}

func TestMemcachedStatsAndRefusals(t *testing.T) {
	t.Parallel()
	p := startOpenPool(t, testbed.MemcachedPool, testbed.Memcached)
	c := testbed.DialMemcached(t, p.proxy.Addr("main"))
	for i := range 30 {
		c.Set(fmt.Sprint("k", i), "v")
	}
	stats := c.Do("stats ")
	for _, want := range []string{"curr_items 30", "pointer_size 64", "servers_answering 3"} {
		if !strings.Contains(stats, "STAT "+want+"\r\n") {
			t.Errorf("no %q in %q", want, stats)
		}
	}
	wantPrefix(t, testbed.DialMemcached(t, p.closed).Do("flush_all"), "CLIENT_ERROR flush_all is refused: it needs allow: [flush]")
	wantPrefix(t, c.Do("stats cachedump 1 0"), "CLIENT_ERROR this proxy serves only")
	wantPrefix(t, c.Do("mg "+encodeKey("__cacheproxy:x")+" b v"), "CLIENT_ERROR keys that start with")
}

func TestMetaWritesAndFlushesAreNeverStale(t *testing.T) {
	for name, cache := range hotKeyCaches {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := startOpenPool(t, testbed.MemcachedPool, testbed.Memcached, cache.settings(fmt.Sprintf("k, %q", binaryKey))...)
			c := testbed.DialMemcached(t, p.proxy.Addr("main"))
			for key, b := range map[string]string{"k": "", encodeKey(binaryKey): " b"} {
				cached := func(want string) {
					t.Helper()
					untilCounted(p.proxy, cache.hits, func() { wantMeta(t, c, want, "mg "+key+b+" v f") })
				}
				cached("EN")
				wantMeta(t, c, "HD", "ms "+key+" 1 F7"+b, "1")
				cached("VA 1 f7\r\n1")
				wantMeta(t, c, "MN", "ma "+key+" q"+b, "mn")
				cached("VA 1 f7\r\n2")
				echo := fmt.Sprintf("HD s1 Oo k%s%s", key, b)
				untilCounted(p.proxy, cache.hits, func() { wantMeta(t, c, echo, "mg "+key+b+" s Oo k") })

				// Of many readers of a stale item, exactly one is told to refresh it.
				wantMeta(t, c, "HD", "md "+key+" I"+b)
				winners := 0
				for range 4 {
					c.Send(strings.Repeat("mg "+key+b+" v f\r\n", 20))
					for range 20 {
						reply := c.Reply()
						if !strings.Contains(reply, " X") {
							t.Fatalf("a stale item read as %q", reply)
						}
						winners += strings.Count(reply, " W")
					}
				}
				if winners != 1 {
					t.Fatalf("%d readers won the lease", winners)
				}
				wantMeta(t, c, "HD", "ms "+key+" 1"+b, "3")
				cached("VA 1 f0\r\n3")
				wantMeta(t, c, "HD", "md "+key+b)
				cached("EN")
				wantMeta(t, c, "HD", "ms "+key+" 1"+b, "4")
				cached("VA 1 f0\r\n4")
				wantMeta(t, c, "OK", "flush_all")
				cached("EN")
			}
		})
	}
}

func TestMetaCommandsDuringADiversion(t *testing.T) {
	t.Parallel()
	p := startOpenPool(t, testbed.MemcachedPool, testbed.Memcached, "timeout: 2s", "failover: {to: next, ttl: 100s}")
	c, key := testbed.DialMemcached(t, p.proxy.Addr("main")), encodeKey(binaryKey)
	wantMeta(t, c, "HD", "ms "+key+" 3 b", "old")
	owner := slices.IndexFunc(p.servers, func(s *testbed.Server) bool { return testbed.DialMemcached(t, s.Addr).Do("mg "+key+" b s") != "EN" })
	direct := testbed.DialMemcached(t, p.servers[owner].Addr)
	direct.Set("bystander", "v")
	awaitState := func(state string) {
		p.proxy.AwaitMetric(1, "cacheproxy_server_state", fmt.Sprint("server=s", owner), "state="+state)
	}

	p.servers[owner].Pause()
	awaitState("diverted")
	wantMeta(t, c, "EN k"+key+" b", "mg "+key+" b k")
	for _, write := range [][]string{{"ma " + key + " b N0"}, {"ms " + key + " 1 b", "1"}, {"ma " + key + " b T0"}} {
		wantMeta(t, c, "HD", write...)
		var ttl int
		if _, err := fmt.Sscanf(c.Do("mg "+key+" b t"), "HD t%d", &ttl); err != nil || ttl < 1 || ttl > 100 {
			t.Fatalf("after %q the key lives for %d s (%v)", write, ttl, err)
		}
	}
	wantMeta(t, c, "VA 1 k"+key+" b O1\r\n2", "mg "+key+" b v k O1")
	wantPrefix(t, c.Do("flush_all"), "SERVER_ERROR flush_all is refused: server")

	p.servers[owner].Resume()
	awaitState("up")
	wantMeta(t, c, "EN", "mg "+key+" b v")
	wantMeta(t, direct, "HD s1", "mg bystander s")
}

func TestMetaCommandsDuringAReshard(t *testing.T) {
	t.Parallel()
	p := startOpenPool(t, testbed.MemcachedPool, testbed.Memcached)
	c := testbed.DialMemcached(t, p.proxy.Addr("main"))
	var keys []string
	for _, key := range reshardKeys(binaryKey, 300) {
		keys = append(keys, encodeKey(key))
		wantMeta(t, c, "HD", "ms "+encodeKey(key)+" 3 b", "old")
	}
	finish := p.beginHeldReshard()
	wantPrefix(t, c.Do("flush_all"), "SERVER_ERROR flush_all is refused: a reshard")
	swapped, stale, untouched := keys[:50], keys[50:100], keys[100:]
	for _, key := range swapped {
		token := strings.TrimPrefix(c.Do("mg "+key+" b c"), "HD c")
		token = strings.TrimPrefix(c.Do("ms "+key+" 3 b c C"+token, "mid"), "HD c")
		wantMeta(t, c, "HD", "ms "+key+" 3 b C"+token, "new")
	}
	for _, key := range stale {
		wantMeta(t, c, "HD", "md "+key+" b I")
		testbed.Eventually(t, "a client to win the lease", func() bool { return strings.Contains(c.Do("mg "+key+" b s"), " W") })
		wantMeta(t, c, "HD", "md "+key+" b")
	}

	finish()
	for want, keys := range map[string][]string{"VA 3\r\nnew": swapped, "EN": stale, "VA 3\r\nold": untouched} {
		for _, key := range keys {
			wantMeta(t, c, want, "mg "+key+" b v")
		}
	}
	wantMeta(t, c, "OK", "flush_all")
}

func TestFailedMetaReadMissesAsMemcachedWould(t *testing.T) {
	t.Parallel()
	proxy := proxyOver(t, testbed.MemcachedPool("pages", testbed.FreeAddr(t)).With("on_read_error: miss"))
	c := testbed.DialMemcached(t, proxy.Addr("pages"))
	c.Send("mg a v\r\nmg b v k Oabc\r\nmg c v q Odef\r\nmn\r\n")
	c.Expect("EN\r\nEN kb Oabc\r\nMN\r\n")
}
