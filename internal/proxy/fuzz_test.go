package proxy_test

import (
	"crypto/rand"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/proxy"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// fuzzClient sends any bytes through a proxy to real servers. The connection must
// end once its input has, and a bystander on the same backend connections must
// get its own replies, both meanwhile and afterwards.
func fuzzClient(f *testing.F, pool testbed.Pool, spell func(key string) (request, reply string), seeds ...string) {
	for _, seed := range seeds {
		f.Add(seed)
	}
	addr := serve(f, pool.With("timeout: 20s"), proxy.SlowLog{})
	var requests, replies string
	for range 16 { // enough keys to reach every server
		request, reply := spell(rand.Text())
		requests, replies = requests+request, replies+reply
	}
	f.Fuzz(func(t *testing.T, input string) {
		if len(input) > 64<<10 {
			t.Skip("the write could block")
		}
		client, bystander := testbed.Dial(t, addr), testbed.Dial(t, addr)
		_, _ = client.Write([]byte(input)) // the proxy may close first
		bystander.Send(requests)
		client.CloseWrite()
		bystander.Expect(replies)
		client.Rest()
		bystander.Send(requests)
		bystander.Expect(replies)
	})
}

func FuzzRedisClient(f *testing.F) {
	small := []string{"--proto-max-bulk-len", "1mb", "--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru"}
	pool := testbed.RedisPool("main", testbed.Redis(f, small...).Addr, testbed.Redis(f, small...).Addr)
	inline := func(commands string) string { return strings.ReplaceAll(commands+";", ";", "\r\n") }
	fuzzClient(f, pool, func(key string) (string, string) {
		return testbed.Command("SET", key, key) + testbed.Command("GET", key), "+OK\r\n$26\r\n" + key + "\r\n"
	},
		testbed.Command("SET", "a", "1")+testbed.Command("MGET", "a", "b", "c")+"*1\r\n$x\r\n",
		inline(`MSET a 1 b "\x00";DEL a b c;RENAME a b;SELECT 0;CLIENT REPLY OFF;QUIT`),
		inline("WATCH a;MULTI;INCR a;GET b;EXEC;MULTI;PING;DISCARD"),
		inline("HELLO 3;CLIENT TRACKING ON;GET a;SET a 2;HGETALL h;RESET"),
		inline("SUBSCRIBE c d;PSUBSCRIBE c*;SSUBSCRIBE s;PING;UNSUBSCRIBE;RESET;PUBLISH c m"),
		inline("RPUSH l 1;BLPOP l 0;XREAD BLOCK 1 STREAMS s $;BLPOP l 0;GET a"),
		inline(`EVAL "return KEYS" 1 a;SCRIPT LOAD "return 1";SCRIPT EXISTS x;EVALSHA x 0`),
		inline("SCAN 0 MATCH * COUNT 5;DBSIZE;INFO;COMMAND INFO get;CONFIG GET save;CLIENT SETNAME n;AUTH x"),
	)
}

func FuzzMemcachedClient(f *testing.F) {
	pool := testbed.MemcachedPool("main", testbed.Memcached(f).Addr, testbed.Memcached(f).Addr)
	fuzzClient(f, pool, func(key string) (string, string) {
		return "set " + key + " 0 0 1\r\nv\r\nget " + key + "\r\n", "STORED\r\nVALUE " + key + " 0 1\r\nv\r\nEND\r\n"
	},
		"set a 0 0 1\r\n1\r\nget a b c\r\ngats 9 a b\r\nincr a 2\r\ntouch a 1\r\ndelete a\r\nquit\r\n",
		"add a 1 2 3 noreply\r\nabc\r\ncas a 0 0 1 7\r\nxy\r\nappend a 0 0 -1\r\nversion\r\n",
		"ms a 2 T9 F1 q O1\r\nhi\r\nmg a v k t c N9 R3\r\nmg YQ== b v k q\r\nma n N0 J1 v\r\nmd a I q\r\nme a\r\nmn\r\n",
		"stats\r\nstats items\r\nverbosity 1\r\nflush_all\r\n",
		testbed.Packets(testbed.Store(testbed.OpSet, "a b", "1", 7, 9), testbed.Packet{Opcode: testbed.OpGetKQ, Key: "a b"},
			testbed.Count(testbed.OpIncrement, "n", 1, 2, 3), testbed.Packet{Opcode: testbed.OpAppend, Key: "n", Value: "x", CAS: 1},
			testbed.Touch(testbed.OpGATK, "n", 9), testbed.Packet{Opcode: testbed.OpStat}, testbed.Packet{Opcode: testbed.OpNoOp}),
	)
}
