package e2e

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A server runs each command atomically, so one command there for each sent is the proof.
func TestKeysThatShareAServerReachItInOneCommand(t *testing.T) {
	t.Parallel()
	for name, setting := range map[string]string{
		"plain":    "hot_keys: {mode: off}",
		"hot keys": "hot_keys: {mode: copy, copy_ttl: 10m, pinned: ['{t}0', '{t}1']}",
		"a lease":  "stampede: {lease: 1m}",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			servers := []*testbed.Server{testbed.Redis(t), testbed.Redis(t)}
			proxy := proxyOver(t, testbed.RedisPool("main", servers[0].Addr, servers[1].Addr).With(setting))
			c := testbed.DialRedis(t, proxy.Addr("main"))
			c.Want("OK", "SET", "{t}0", "0")
			if name == "hot keys" {
				untilCounted(proxy, copyHitsMetric, func() { c.Want("0", "GET", "{t}0") })
			}
			owner := slices.IndexFunc(servers, func(s *testbed.Server) bool { return testbed.DialRedis(t, s.Addr).Do("EXISTS", "{t}0").Text == "1" })
			monitor := testbed.DialRedis(t, servers[owner].Addr)
			monitor.Want("OK", "MONITOR")

			for _, size := range []int{3, 300} {
				keys, value := reshardKeys("{t}", size), strconv.Itoa(size)
				names := strings.Join(keys, " ")
				for _, exchange := range [][2]string{
					{"MSET " + strings.Join(keys, " "+value+" ") + " " + value, "OK"},
					{"GET {t}0", value},
					{"MGET " + names, "[" + strings.Repeat(value+" ", size-1) + value + "]"},
					{"EXISTS " + names, value},
					{"DEL " + names, value},
				} {
					words := strings.Fields(exchange[0])
					c.Want(exchange[1], words...)
					if words[0] == "GET" {
						continue
					}
					heard := ""
					for !strings.Contains(heard, `] "`+words[0]+`" "{t}`) {
						heard = monitor.Reply().Text
					}
					if got := strings.Count(heard, `"{t}`); got != size {
						t.Fatalf("%s of %d keys reached the server with %d", words[0], size, got)
					}
				}
			}
		})
	}
}

func TestALongMultiGetKeepsItsPlaceInAPipeline(t *testing.T) {
	b := startTxnBed(t, "")
	c, names := dialRESP3(t, b.proxy.Addr("main")), strings.Join(reshardKeys("{t}", 300), " ")
	c.Send(respPipeline("SET {t}0 a", "LPUSH {t}1 x", "MGET "+names, "SET {t}0 b", "MGET "+names))
	wantNext(t, c, "OK", "1", "[a (nil) …", "OK", "[b (nil) …")
}
