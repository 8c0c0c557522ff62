package e2e

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// An older Redis refuses a rule for these.
var recentCommands = []string{"HPTTL", "HPEXPIRETIME", "HPEXPIREAT", "XCFGSET", "XNACK"}

// documentedRights turns a row of the manual's table into ACL rules.
func documentedRights(t *testing.T, row string) (rules []string) {
	t.Helper()
	page, err := os.ReadFile("../docs/security.md")
	if err != nil {
		t.Fatal(err)
	}
	_, table, _ := strings.Cut(string(page), "### What the pool's login needs")
	_, commands, found := strings.Cut(table, "\n| "+row+" |")
	if !found {
		t.Fatalf("the manual has no row %q", row)
	}
	commands, _, _ = strings.Cut(commands, "\n")
	for _, name := range regexp.MustCompile("`([A-Z_ ]+)`").FindAllStringSubmatch(commands, -1) {
		if !slices.Contains(recentCommands, name[1]) {
			rules = append(rules, "+"+strings.ReplaceAll(name[1], " ", "|"))
		}
	}
	return rules
}

// A restrictedPool is two of three servers, whose login has only some rights.
type restrictedPool struct {
	*testing.T
	servers []*testbed.Server
	pool    testbed.Pool
	proxy   *testbed.Proxy
	client  *testbed.RedisConn
}

// want takes requests, each followed by its reply.
func (p *restrictedPool) want(exchanges ...string) {
	p.Helper()
	for exchange := range slices.Chunk(exchanges, 2) {
		p.client.Want(exchange[1], strings.Fields(exchange[0])...)
	}
}

// wantOfEach sends a command for keys enough to reach every server.
func (p *restrictedPool) wantOfEach(command, reply string) {
	p.Helper()
	for _, key := range reshardKeys("k", 30) {
		retryUntilServed(p.T, p.client, reply, command, key)
	}
}

// moveLargeKeys takes a key of each type to the third server.
func moveLargeKeys(p *restrictedPool) {
	for _, server := range p.servers {
		for _, command := range recentCommands {
			testbed.DialRedis(p, server.Addr).Do("ACL", "SETUSER", "proxy", "+"+command)
		}
	}
	source := testbed.DialRedis(p, p.servers[0].Addr)
	p.pool.Servers = p.pool.Servers[:1]
	p.proxy.SetRouting(testbed.Routing(p.pool))
	source.Want("(nil)", "EVAL", `redis.call('SETRANGE', 'k:string', 9e6, 'v')
		for i = 1, 36 do
			local large = i .. string.rep('v', 250000)
			redis.call('RPUSH', 'k:list', large)
			redis.call('SADD', 'k:set', large)
			redis.call('ZADD', 'k:zset', i, large)
			redis.call('HSET', 'k:hash', i, large)
			redis.call('XADD', 'k:stream', i .. '-0', 'f', large)
		end
		redis.call('EXPIRE', 'k:list', 1000)
		redis.call('XGROUP', 'CREATE', 'k:stream', 'g', 0)
		redis.call('XREADGROUP', 'GROUP', 'g', 'c', 'COUNT', 2, 'STREAMS', 'k:stream', '>')
		redis.call('XDEL', 'k:stream', '2-0')`, "0")
	source.Want("OK", "CONFIG", "RESETSTAT")
	document := testbed.Routing(testbed.RedisPool("main", p.servers[2].Addr).With(p.pool.Settings...).With("reshard: move"))
	p.proxy.SetRouting(strings.Replace(document, "name: s0", "name: s2", 1))
	p.want("EXISTS k:string k:list k:set k:zset k:hash k:stream", "6")
	if strings.Contains(source.Do("INFO", "commandstats").Text, "cmdstat_dump") {
		p.Error("a key went whole")
	}
}

func TestDocumentedRightsAreEnough(t *testing.T) {
	t.Parallel()
	for _, feature := range []struct {
		row, clientRights string
		settings          []string
		use               func(p *restrictedPool)
	}{
		{"hot-key copies and the near cache", "+incr +strlen", []string{"hot_keys: {mode: copy, pinned: [k]}"}, func(p *restrictedPool) {
			p.want("INCR k", "1")
			untilCounted(p.proxy, copyHitsMetric, func() { p.want("STRLEN k", "1") })
			p.want("INCR k", "2")
		}},
		{"stampede leases and TTL jitter", "+setex", []string{"stampede: {lease: 1s, ttl_jitter: 10%}"}, func(p *restrictedPool) {
			p.want("GET k", "(nil)", "SETEX k 1000 v", "OK", "GET k", "v")
		}},
		{"the fence", "+getset", []string{"stampede: {fence: 1m}"}, func(p *restrictedPool) {
			p.want("GET k", "(nil)", "SET k v", "OK", "GETSET k w", "v", "SET k x", "OK", "GET k", "(nil)")
		}},
		{"reshards", "+incr &__redis__:invalidate", []string{"reshard: move"}, func(p *restrictedPool) {
			p.wantOfEach("INCR", "1")
			p.pool.Servers = append(p.pool.Servers, p.servers[2].Addr)
			p.proxy.SetRouting(testbed.Routing(p.pool))
			p.wantOfEach("INCR", "2")
		}},
		{"reshards of keys over 8 MiB", "&__redis__:invalidate " + strings.Join(documentedRights(t, "reshards"), " "), nil, moveLargeKeys},
		{"failover", "+persist", []string{"failover: {to: next}", "timeout: 300ms"}, func(p *restrictedPool) {
			p.servers[0].Pause()
			p.wantOfEach("PERSIST", "0")
			p.servers[0].Resume()
			p.proxy.AwaitMetric(1, "cacheproxy_server_state", "pool=main", "server=s0", "state=up")
		}},
		{"transactions", "+watch +multi +exec +discard +incr", nil, func(p *restrictedPool) {
			p.want("WATCH k", "OK", "MULTI", "OK", "DISCARD", "OK", "WATCH k", "OK", "MULTI", "OK", "INCR k", "QUEUED", "EXEC", "[1]")
		}},
		{"blocking commands", "+blpop +xread", nil, func(p *restrictedPool) {
			p.want("BLPOP k 0.01", "(nil)", "XREAD BLOCK 10 STREAMS k $", "(nil)")
		}},
		{"scripts", "", nil, func(p *restrictedPool) {
			p.want("EVALSHA "+p.client.Do("SCRIPT", "LOAD", "return 7").Text+" 1 k", "7")
		}},
		{"`DBSIZE`, `RANDOMKEY`", "+incr +dbsize +randomkey", nil, func(p *restrictedPool) {
			p.want("INCR k", "1", "DBSIZE", "1", "RANDOMKEY", "k")
		}},
	} {
		t.Run(feature.row, func(t *testing.T) {
			t.Parallel()
			p := &restrictedPool{T: t}
			rules := slices.Concat([]string{"ACL", "SETUSER", "proxy", "on", ">" + accessPassword, "~k*", "~__cacheproxy:*"},
				documentedRights(t, "connections"), documentedRights(t, "stamps"), documentedRights(t, feature.row), strings.Fields(feature.clientRights))
			for range 3 {
				server := testbed.Redis(t)
				testbed.DialRedis(t, server.Addr).Want("OK", rules...)
				p.servers = append(p.servers, server)
			}
			p.pool = testbed.RedisPool("main", p.servers[0].Addr, p.servers[1].Addr).
				With("auth: {username: proxy, password_env: PW}").With(feature.settings...)
			p.proxy = testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(p.pool), Env: []string{"PW=" + accessPassword}})
			p.client = testbed.DialRedis(t, p.proxy.Addr("main"))
			feature.use(p)
			for _, server := range p.servers {
				testbed.DialRedis(t, server.Addr).Want("[]", "ACL", "LOG")
			}
		})
	}
}
