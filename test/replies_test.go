package e2e

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestAKeyNamedNoreplyDrawsItsReply(t *testing.T) {
	t.Parallel()
	// From 1.6.40, memcached is silent on any write whose last word is noreply.
	newer := testbed.ScriptedMemcached(t, func(words []string) string {
		if words[len(words)-1] == "noreply" {
			return ""
		}
		return map[string]string{"delete": "NOT_FOUND", "add": "NOT_STORED", "set": "STORED", "touch": "NOT_FOUND", "incr": "NOT_FOUND"}[words[0]] + "\r\n"
	})
	installed := testbed.Memcached(t).Addr
	testbed.DialMemcached(t, installed).Set("lock", "held")
	const tooLarge = 2 << 20
	for _, server := range []string{newer, installed} {
		proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(testbed.MemcachedPool("pages", server)), Threads: 1})
		for _, step := range [][2]string{
			{"delete noreply", "NOT_FOUND"},
			{"add lock 0 0 1\r\nx", "NOT_STORED"},
			{"set other 0 0 1\r\nx", "STORED"},
			{"delete noreply noreply\r\ntouch absent 1", "NOT_FOUND"},
			{"delete  noreply 0", "NOT_FOUND"},
			{"touch noreply 1", "NOT_FOUND"},
			{"incr noreply 1", "NOT_FOUND"},
			{"set noreply 0 0 1\r\nx", "STORED"},
			{fmt.Sprintf("set noreply 0 0 %d\r\n%s", tooLarge, strings.Repeat("x", tooLarge)), "SERVER_ERROR object too large for cache"},
			{"delete noreply", "NOT_FOUND"},
		} {
			if got := testbed.DialMemcached(t, proxy.Addr("pages")).Do(step[0]); got != step[1] {
				t.Errorf("%.40q: got %q, want %q", step[0], got, step[1])
			}
		}
		proxy.AwaitMetric(1, "cacheproxy_server_connects_total")
	}
}

// Each key is a number, and the reply to its increment.
func TestASilentOrTalkativeServerNeverCrossesClients(t *testing.T) {
	t.Parallel()
	const clients, faulty = 8, "3"
	var copies atomic.Int32 // of the reply for that key
	answer := func(key, format string) string {
		if key == faulty {
			return strings.Repeat(fmt.Sprintf(format, key), int(copies.Load()))
		}
		return fmt.Sprintf(format, key)
	}
	redis := testbed.ScriptedRedis(t, func(conn redcon.Conn, args []string) {
		conn.WriteRaw([]byte(answer(args[len(args)-1], ":%s\r\n")))
	})
	memcached := testbed.ScriptedMemcached(t, func(words []string) string { return answer(words[1], "%s\r\n") })
	for request, pool := range map[string]testbed.Pool{
		"INCR %d\r\n":   testbed.RedisPool("main", redis),
		"incr %d 1\r\n": testbed.MemcachedPool("main", memcached),
	} {
		proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool), Threads: 1})
		var conns []*testbed.MemcachedConn // for its lines
		for range clients {
			conns = append(conns, testbed.DialMemcached(t, proxy.Addr("main")))
		}
		served := func(client int) bool {
			line := strings.TrimPrefix(conns[client].Line(), ":")
			if line != fmt.Sprint(client) && !strings.Contains(line, "ERR") {
				t.Fatalf("client %d got %q", client, line)
			}
			return line == fmt.Sprint(client)
		}
		for round := range int32(6) {
			copies.Store(round % 2 * 2)
			for client, c := range conns {
				c.Send(fmt.Sprintf(request, client))
			}
			for client := range conns {
				served(client)
			}
			testbed.Eventually(t, "the pool to serve again", func() bool {
				conns[0].Send(fmt.Sprintf(request, 0))
				return served(0)
			})
		}
	}
}
