package e2e

import (
	"fmt"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/clients"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// The pool has twemproxy's placement, and so no hash tags. MYAPPEND is not in the table.
func TestStockServersUnderAFenceNamespacesDatabasesAndClusterMode(t *testing.T) {
	t.Parallel()
	clients.EachRedis(t, func(t *testing.T, describe clients.Describe) {
		start := func() string {
			return testbed.Start(t, describe(testbed.FreeAddr(t), "--rename-command", "append", "myappend")).Addr
		}
		mirror := testbed.Redis(t)
		proxy := testbed.StartProxy(t, testbed.ProxyConfig{
			Routing: testbed.Routing(
				testbed.RedisPool("main", start(), start()).With("placement: ketama", "databases: 3", longFence, fleetNamespaces, "mirror: {to: twin}"),
				testbed.RedisPool("twin", mirror.Addr).With("databases: 3")),
			Threads: 1, Env: []string{"PW=" + accessPassword},
			Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: `cluster_mode: true, allow: [keys, flush], users: [{password_env: PW}, ` +
				`{name: one, password_env: PW, key_prefixes: ["user:7:"]}, {name: part, password_env: PW, key_prefixes: ["user:7:cart"]}]`}},
		})
		dial := func(t *testing.T, user string, database string) *testbed.RedisConn {
			c := logIn(t, proxy.Addr("main"), user)
			c.Want("OK", "SELECT", database)
			return c
		}
		step := func(name string, test func(t *testing.T, reader, writer *testbed.RedisConn)) {
			t.Run(name, func(t *testing.T) { test(t, dial(t, "default", "1"), dial(t, "default", "1")) })
		}
		step("each database has its own fence", func(t *testing.T, reader, writer *testbed.RedisConn) {
			converse(t, reader, "MGET k user:1:k;SELECT 2;MGET k user:1:k", "[(nil) (nil)]", "OK", "[(nil) (nil)]")
			converse(t, writer, "DEL k user:1:", "1")
			converse(t, reader, "MSET k new user:1:k new;MGET k user:1:k;DBSIZE", "OK", "[new new]", "2")
			converse(t, reader, "SELECT 1;MSET k old user:1:k old;DBSIZE;KEYS *", "OK", "OK", "0", "[]")
		})
		step("an unlisted command is a write", func(t *testing.T, reader, writer *testbed.RedisConn) {
			for _, key := range []string{"plain", "user:2:k"} {
				converse(t, reader, "GET "+key, "(nil)")
				converse(t, writer, fmt.Sprintf("MYAPPEND %s new;GET %[1]s", key), "3", "new")
				converse(t, reader, fmt.Sprintf("SET %s old;EXISTS %[1]s", key), "OK", "0")
			}
			converse(t, writer, "MYAPPEND user:3:k v;DEL user:3:;EXISTS user:3:k", "1", "1", "0")
		})
		step("keys that share a tag but not a server", func(t *testing.T, c, _ *testbed.RedisConn) {
			keys, pairs := "", ""
			for i := range 20 {
				keys, pairs = keys+fmt.Sprintf(" {t}%d:%[1]d", i), pairs+fmt.Sprintf(" {t}%d:%[1]d v", i)
			}
			converse(t, c, "MSET"+pairs+";SUNION"+keys+";BRPOP"+keys+" 0;DEL"+keys, "OK", "CROSSSLOT", "allow: [split_transactions]", "20")
		})
		step("a namespace needs its name's prefix", func(t *testing.T, c, _ *testbed.RedisConn) {
			converse(t, c, "MSET user:7:cart 1 user:7:name 2 user:8:name 3", "OK")
			converse(t, dial(t, "part", "1"), "KEYS *;DEL user:7:;GET user:7:cart", "[user:7:cart]", "(error) NOPERM", "1")
			converse(t, dial(t, "one", "1"), "DEL user:8:;DEL user:7:;KEYS *", "(error) NOPERM", "1", "[]")
			converse(t, c, "GET user:8:name", "3")
		})
		step("a mirror gets no key of a namespace", func(t *testing.T, c, _ *testbed.RedisConn) {
			converse(t, c, "SET user:9:k v;MSET user:9:j v last v", "OK", "OK")
			twin := dialDatabase(t, mirror.Addr, 1)
			testbed.Eventually(t, "the mirror to get a write", func() bool { return twin.Do("GET", "last").Text == "v" })
			twin.Want("[]", "KEYS", "user:*")
		})
		step("scripts stay in sight", func(t *testing.T, c, _ *testbed.RedisConn) {
			const selects, undeclared = "a script cannot SELECT", "whole from KEYS"
			converse(t, c, `EVAL "redis.call('select', 0)" 0;SCRIPT LOAD "redis.call('SELECT', 0)";MULTI;EVAL "redis.pcall('select', 0)" 0;EXEC`,
				selects, selects, "OK", selects, "EXECABORT")
			converse(t, c, `FUNCTION LOAD "#!lua name=l\nredis.register_function('f', function(_, a) return redis.call('GET', 'user:' .. a[1] .. ':k') end)"`, undeclared)
			digest := c.Do("SCRIPT", "LOAD", "return redis.call('EXISTS', ARGV[1])").Text
			converse(t, c, fmt.Sprintf("EVALSHA %s 0 user:9:k;EVALSHA %[1]s 0 user:9", digest), undeclared, "0")
			converse(t, c, `EVAL "return redis.call('GET', KEYS[1])" 1 user:9:k`, "v")
		})
	})
}
