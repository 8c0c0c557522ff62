package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A valueStore is a pool "main" of one real server, in either protocol.
type valueStore struct {
	t      *testing.T
	server *testbed.Server
	pool   testbed.Pool
}

func forEachValueStore(t *testing.T, test func(t *testing.T, s valueStore)) {
	t.Parallel()
	t.Run("redis", func(t *testing.T) {
		t.Parallel()
		test(t, redisValueStore(t))
	})
	t.Run("memcached", func(t *testing.T) {
		t.Parallel()
		server := testbed.Memcached(t)
		test(t, valueStore{t, server, testbed.MemcachedPool("main", server.Addr)})
	})
}

func redisValueStore(t *testing.T, args ...string) valueStore {
	server := testbed.Redis(t, args...)
	return valueStore{t, server, testbed.RedisPool("main", server.Addr)}
}

func (s valueStore) proxy(settings ...string) *testbed.Proxy {
	return proxyOver(s.t, s.pool.With(settings...))
}

// A valueClient makes the requests that both protocols have.
type valueClient struct {
	t         *testing.T
	redis     *testbed.RedisConn // one of the two is nil
	memcached *testbed.MemcachedConn
}

const noValue = "(nil)"

func (s valueStore) dial(addr string) valueClient {
	if s.pool.Protocol == "redis" {
		return valueClient{t: s.t, redis: testbed.DialRedis(s.t, addr)}
	}
	return valueClient{t: s.t, memcached: testbed.DialMemcached(s.t, addr)}
}

func (c valueClient) ask(key string) {
	if c.redis != nil {
		c.redis.Send(testbed.Command("GET", key))
	} else {
		c.memcached.Send("get " + key + "\r\n")
	}
}

func (c valueClient) answer() string {
	if c.redis != nil {
		return c.redis.Reply().String()
	}
	reply := c.memcached.Reply()
	if lines := strings.Split(reply, "\r\n"); len(lines) == 3 {
		return lines[1]
	}
	return strings.Replace(reply, "END", noValue, 1)
}

func (c valueClient) get(key string) string {
	c.ask(key)
	return c.answer()
}

func (c valueClient) want(key, want string) {
	c.t.Helper()
	if got := c.get(key); got != want {
		c.t.Fatalf("%s is %.100q, want %.100q", key, got, want)
	}
}

func (c valueClient) set(key, value string) {
	if c.redis != nil {
		c.redis.Want("OK", "SET", key, value)
	} else {
		c.memcached.Set(key, value)
	}
}

func (c valueClient) delete(key string) {
	if c.redis != nil {
		c.redis.Do("DEL", key)
	} else {
		c.memcached.Do("delete " + key)
	}
}

const (
	leaseMisses  = "cacheproxy_stampede_misses_total"
	leaseWaiting = "cacheproxy_stampede_waiting"
	longLease    = "stampede: {lease: 1m}"
)

// missTogether has 200 readers on two proxies miss a key, and requires
// one miss in each round and the value for all the others.
func missTogether(t *testing.T, s valueStore, rounds int, a, b *testbed.Proxy) {
	var readers []valueClient
	for range 100 {
		readers = append(readers, s.dial(a.Addr("main")), s.dial(b.Addr("main")))
	}
	writer := s.dial(b.Addr("main"))
	for round := 1; round <= rounds; round++ {
		for _, reader := range readers {
			reader.ask("k")
		}
		testbed.Eventually(t, "all but one reader to wait", func() bool {
			granted := a.Metric(leaseMisses, "outcome=granted") + b.Metric(leaseMisses, "outcome=granted")
			return granted == float64(round) && a.Metric(leaseWaiting)+b.Metric(leaseWaiting) == 199
		})
		value := fmt.Sprint("v", round)
		writer.set("k", value)
		got := map[string]int{}
		for _, reader := range readers {
			got[reader.answer()]++
		}
		if got[noValue] != 1 || got[value] != 199 {
			t.Fatalf("round %d: the readers got %v", round, got)
		}
		writer.delete("k")
	}
}

func TestLeaseLetsOneMissThrough(t *testing.T) {
	forEachValueStore(t, func(t *testing.T, s valueStore) {
		missTogether(t, s, 2, s.proxy(longLease), s.proxy(longLease))
	})
}

func TestLeaseOnAKeyThatIsNeverSet(t *testing.T) {
	forEachValueStore(t, func(t *testing.T, s valueStore) {
		const lease = 600 * time.Millisecond
		p := s.proxy("stampede: {lease: " + lease.String() + "}")
		holder, other := s.dial(p.Addr("main")), s.dial(p.Addr("main"))
		start := time.Now()
		holder.want("k", noValue)
		s.dial(s.server.Addr).want("k", noValue) // no placeholder
		other.want("k", noValue)
		if waited := time.Since(start); waited < lease-time.Millisecond {
			t.Errorf("the second reader had its miss after %v", waited)
		}
		other.want("k", noValue)
		if granted := p.Metric(leaseMisses, "outcome=granted"); granted != 1 && time.Since(start) < 5*lease {
			t.Errorf("%v leases were granted, one after another", granted)
		}
	})
}

func TestLeaseHolderDoesNotWaitForItself(t *testing.T) {
	forEachValueStore(t, func(_ *testing.T, s valueStore) {
		c := s.dial(s.proxy(longLease).Addr("main"))
		c.want("k", noValue)
		c.want("k", noValue)
		c.set("k", "v")
		c.want("k", "v")
	})
}

func TestLeaseCoversKeysOfAMultiGet(t *testing.T) {
	forEachValueStore(t, func(_ *testing.T, s valueStore) {
		p := s.proxy(longLease)
		holder, reader := s.dial(p.Addr("main")), s.dial(p.Addr("main"))
		holder.set("there", "1")
		holder.want("leased", noValue)
		if reader.redis != nil {
			reader.redis.Send(testbed.Command("MGET", "there", "leased", "absent", "absent"))
		} else {
			reader.memcached.Send("get there leased absent absent\r\n")
		}
		p.AwaitMetric(3, leaseMisses, "outcome=granted")
		p.AwaitMetric(1, leaseWaiting)
		holder.set("leased", "2")
		if reader.redis != nil {
			reader.redis.Expect("*4\r\n$1\r\n1\r\n$1\r\n2\r\n$-1\r\n$-1\r\n")
		} else {
			reader.memcached.Expect("VALUE there 0 1\r\n1\r\nVALUE leased 0 1\r\n2\r\nEND\r\n")
		}
	})
}

func TestLeaseThatCannotBeTakenIsAMiss(t *testing.T) {
	t.Parallel()
	s := redisValueStore(t, "--maxmemory", "1", "--maxmemory-policy", "noeviction")
	p := s.proxy(longLease)
	for range 2 {
		s.dial(p.Addr("main")).want("k", noValue)
	}
	p.AwaitMetric(2, leaseMisses, "outcome=unguarded")
}

// Some reader always has most of a lease to wait, which is longer than a hold.
func TestLeaseGivesWayToAReshardsHold(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	const lease = "stampede: {lease: 1s}"
	b.await(b.put(b.pool(3, lease)))
	holder, keys := testbed.DialRedis(t, b.addr(0)), 0
	addWaiter := func() {
		keys++
		holder.Want(noValue, "GET", fmt.Sprint("k", keys))
		testbed.DialRedis(t, b.addr(0)).Send(testbed.Command("GET", fmt.Sprint("k", keys)))
	}
	addWaiter()
	revision := b.put(b.pool(4, lease))
	testbed.Eventually(t, "the new table", func() bool {
		addWaiter()
		return b.proxies[0].Status().RoutingRevision == revision
	})
}

func TestLeaseGivesWayToAnOutage(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		b.join(testbed.ProxyConfig{Routing: b.document("failover: {to: gutter}", longLease)})
		p, key := b.proxies[0], b.keysOf(1, 1)[0]
		b.expect(outageMiss, key)
		waiter := valueStore{t: b.T, pool: b.pool}.dial(p.Addr("main"))
		waiter.ask(key)
		b.servers[0].Kill()
		b.awaitState("diverted")
		if got := waiter.answer(); got != noValue {
			b.Errorf("the waiter got %q", got)
		}
	})
}

const halfJitter = "stampede: {ttl_jitter: 50%}"

// wantJitter stores with a TTL of 10,000 s many times, and checks the seconds
// that store finds left.
func wantJitter(t *testing.T, command string, jittered bool, store func(key string) (left int)) {
	t.Helper()
	const slack = 60 // for the time the test takes
	least, most := 1<<30, 0
	for i := range 40 {
		left := store(fmt.Sprint(strings.ReplaceAll(command, " ", "_"), i))
		least, most = min(least, left), max(most, left)
	}
	spread := least >= 5000-slack && most-least > 2000
	if most > 10002 || jittered && !spread || !jittered && least < 10000-slack {
		t.Errorf("%s left TTLs from %d to %d s", command, least, most)
	}
}

func TestJitterOnRedis(t *testing.T) {
	t.Parallel()
	s := redisValueStore(t)
	c, direct := testbed.DialRedis(t, s.proxy(halfJitter).Addr("main")), testbed.DialRedis(t, s.server.Addr)
	at := fmt.Sprint(time.Now().Unix() + 10000)
	for command, jittered := range map[string]bool{
		"SET K nx EX 10000": true, "set K v xx px 10000000 get": true,
		"SET K v EXAT " + at: true, "SET K v PXAT " + at + "000": true,
		"SETEX K 10000 v": true, "PSETEX K 10000000 v": true,
		"SET K v NX EX 10000": false, "SET K v EX 10000 nx": false, "EXPIRE K 10000": false,
	} {
		wantJitter(t, command, jittered, func(key string) int {
			if !strings.Contains(strings.ToLower(command[8:]), "nx") {
				c.Want("OK", "SET", key, "old")
			}
			c.Do(strings.Fields(strings.Replace(command, " K ", " "+key+" ", 1))...)
			left, _ := strconv.Atoi(direct.Do("TTL", key).Text)
			return left
		})
	}
	for _, command := range []string{
		"SET k v EX 0", "SET k v EX -50", "SET k v EX +500", "SET k v EX 0500", "SET k v EX 5.5", "SET k v EX",
		"SET k v EX 500 PX 500", "SET k v EX 500 KEEPTTL", "SET k v EX 9223372036854775807",
		"SET k v PX 9223372036854775807", "SETEX k 0 v", "SETEX k ten v", "SET k v PX 1", "SET k v EXAT 5",
	} {
		c.Want(direct.Do(strings.Fields(command)...).String(), strings.Fields(command)...)
	}
	c.Want(direct.Do("SETEX", "k", "", "v").String(), "SETEX", "k", "", "v")
	c.Want("OK", "SET", "k", "v")
	direct.Want("-1", "TTL", "k")
}

func TestJitterOnMemcached(t *testing.T) {
	t.Parallel()
	server := testbed.Memcached(t)
	p := proxyOver(t, testbed.MemcachedPool("main", server.Addr).With(halfJitter))
	c, direct := testbed.DialMemcached(t, p.Addr("main")), testbed.DialMemcached(t, server.Addr)
	number := func(key, flag string) int {
		n, _ := strconv.Atoi(strings.TrimPrefix(direct.Do("mg "+key+" "+flag), "HD "+flag))
		return n
	}
	for command, jittered := range map[string]bool{
		"set K 7 10000 1": true, fmt.Sprintf("set K 7 %d 1", time.Now().Unix()+10000): true,
		"replace  K 7 +10000 1": true, "cas K 7 10000 1 UNIQUE": true, "add K 7 10000 1": false,
	} {
		wantJitter(t, command, jittered, func(key string) int {
			if jittered {
				c.Set(key, "old")
			}
			c.Do(strings.NewReplacer("K", key, "UNIQUE", fmt.Sprint(number(key, "c"))).Replace(command), "v")
			if got := c.Do("get " + key); got != "VALUE "+key+" 7 1\r\nv\r\nEND" {
				t.Fatalf("after %s: %q", command, got)
			}
			return number(key, "t")
		})
	}
	before := p.Metric("cacheproxy_stampede_jittered_total")
	for range 20 {
		for _, exptime := range []string{"0", "1", "2", "-1", "2592001"} {
			c.Do("set k 0 "+exptime+" 1", "v")
		}
	}
	if after := p.Metric("cacheproxy_stampede_jittered_total"); before == 0 || after != before {
		t.Errorf("%v writes were jittered, then %v with no TTL to spare", before, after-before)
	}
}

func TestLeaseOverALongMultiGet(t *testing.T) {
	t.Parallel()
	s := redisValueStore(t)
	c := s.dial(s.proxy(longLease).Addr("main"))
	const keys = 3000
	request := []string{"MGET"}
	for i := range keys {
		request = append(request, fmt.Sprint("k", i))
	}
	c.set("k7", "v")
	if items := c.redis.Do(request...).Items; len(items) != keys || items[7].Text != "v" || !items[keys-1].Null {
		t.Errorf("got %d items, starting %.8v", len(items), items)
	}
}
