package chaos

import (
	"bytes"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// The real load and judge must catch broken stand-ins for a fleet.
func TestBrokenProxiesAreCaught(t *testing.T) {
	t.Parallel()
	twoCaches := func(start func(testing.TB, ...string) *testbed.Server) func(*testing.T) []string {
		return func(t *testing.T) []string { return []string{start(t).Addr, start(t).Addr} }
	}
	tampered := func(start func(testing.TB, ...string) *testbed.Server, old, with string) func(*testing.T) []string {
		return func(t *testing.T) []string { return []string{tamper(t, start(t).Addr, old, with)} }
	}
	// The script's arguments are those of APPEND, so they can follow it unchanged.
	appendAs := func(script string) func(*testing.T) []string {
		return tampered(testbed.Redis, "*3\r\n$6\r\nAPPEND\r\n", "*5"+testbed.Command("EVAL", script, "1")[2:])
	}
	const appendOnce = "redis.call('APPEND', KEYS[1], ARGV[1])"
	for name, c := range map[string]struct {
		protocol protocol.Name
		start    func(*testing.T) []string
		want     history.Anomaly
	}{
		"redis caches that share nothing":     {protocol.Redis, twoCaches(testbed.Redis), history.Stale},
		"memcached caches that share nothing": {protocol.Memcached, twoCaches(testbed.Memcached), history.Stale},
		"redis answers for another key":       {protocol.Redis, tampered(testbed.Redis, "GET\r\n$5\r\nkey:0", "GET\r\n$5\r\nkey:1"), history.Unwritten},
		"memcached answers for another key":   {protocol.Memcached, tampered(testbed.Memcached, "get key:0\r", "get key:1\r"), wrongReply},
		"a reply too many":                    {protocol.Redis, tampered(testbed.Redis, "*2\r\n$3\r\nDEL", "PING\r\n*2\r\n$3\r\nDEL"), wrongReply},
		"a write is sent twice":               {protocol.Redis, appendAs("local n = " + appendOnce + " " + appendOnce + " return n"), doubled},
		"a job's data is dropped":             {protocol.Redis, tampered(testbed.Redis, "'job:' .. ARGV[1]", "'bin:' .. ARGV[1]"), jobBare},
		"a job is dropped":                    {protocol.Redis, tampered(testbed.Redis, "'waiting', ARGV", "'nowhere', ARGV"), jobLost},
		"a memcached append is misplaced":     {protocol.Memcached, tampered(testbed.Memcached, "\nappend ", "\nprepend "), outOfOrder},
		"a write is dropped":                  {protocol.Redis, appendAs("return #ARGV[1]"), lost},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := startLoad(t, c.protocol, 1, clock{time.Now()}, c.start(t))
			l.refill()
			testbed.Eventually(t, string(c.want), func() bool {
				l.mu.Lock()
				defer l.mu.Unlock()
				return slices.ContainsFunc(judge(l.ops, &evidence{}).violations, func(v history.Violation) bool {
					return strings.HasPrefix(string(v.Anomaly), string(c.want))
				})
			})
		})
	}
}

// tamper relays to a server, and replaces some bytes of the requests on the way.
func tamper(t *testing.T, server, old, with string) (addr string) {
	return testbed.Rewrite(t, server, func(piece []byte) []byte { return bytes.ReplaceAll(piece, []byte(old), []byte(with)) })
}
