package e2e

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	splitViews     = `split_counters: {prefixes: ["views:"], ways: 16}`
	partIncrements = "cacheproxy_counter_part_increments_total"
	splitHead      = protocol.VersionMark + "split:"
)

// A counterBed is two proxies over three servers, with a fourth to spare.
type counterBed struct{ *outageBed }

func (b counterBed) routing(settings ...string) string {
	return testbed.Routing(b.pool.With("timeout: 10s").With(settings...))
}

func (b counterBed) edit(settings ...string) {
	b.Helper()
	revision := b.etcd.PutRouting(b.routing(settings...))
	for _, p := range b.proxies {
		p.AwaitRevision(revision)
	}
}

// add returns the increment's reply, which is outageMiss or outageError unless it is a number.
func (u outageUser) add(key string) string {
	if u.redis != nil {
		if reply := u.redis.Do("INCR", key); !reply.IsError() {
			return reply.String()
		}
		return outageError
	}
	switch reply := strings.TrimSpace(u.memcached.Do("incr " + key + " 1")); {
	case reply == "NOT_FOUND":
		return outageMiss
	case strings.Contains(reply, "ERROR"):
		return outageError
	default:
		return reply
	}
}

func (b counterBed) owner(key string) string {
	table, err := routing.Parse([]byte(b.routing()))
	if err != nil {
		b.Fatal(err)
	}
	return b.pool.Servers[table.Pool("main").Place([]byte(key))]
}

// split increments a key until both proxies do so on its parts, and returns its value.
func (b counterBed) split(key string) int {
	b.Helper()
	for i, p := range b.proxies {
		p.UntilGrown(partIncrements, 1, func() {
			for range 40 {
				b.users[i].add(key)
			}
		})
	}
	value, err := strconv.Atoi(b.users[0].tryRead(key))
	if err != nil {
		b.Fatalf("%s is no number once it is split: %v", key, err)
	}
	return value
}

// parts returns the names of a split key's parts, by their servers.
func (b counterBed) parts(key string) map[string]string {
	b.Helper()
	table, _ := routing.Parse([]byte(b.routing()))
	head := b.dial(b.owner(key)).tryRead(key)
	fields, names := strings.Split(strings.TrimPrefix(head, splitHead), ":"), map[string]string{}
	if !strings.HasPrefix(head, splitHead) {
		b.Fatalf("%s is %q on its server, and so not split", key, head)
	}
	for salt := range strings.SplitSeq(fields[2], ",") {
		name := table.Pool("main").AppendStoredName(nil, []byte("views:"+fields[0]+salt), protocol.CounterPart)
		names[b.pool.Servers[table.Pool("main").Place(name)]] = string(name)
	}
	return names
}

// hammer increments a key through both proxies until stop, which returns how many times.
// Meanwhile every read must lie between the increments acknowledged before it and those
// begun by its end.
func (b counterBed) hammer(key string) (stop func() int64) {
	var begun, acknowledged atomic.Int64
	var stopped atomic.Bool
	var running sync.WaitGroup
	b.users[0].write("0", key)
	for i := range 4 {
		user := b.dial(b.proxies[i%2].Addr("main"))
		running.Go(func() {
			for n := 0; !stopped.Load(); n++ {
				begun.Add(1)
				if reply := user.add(key); strings.HasPrefix(reply, "(") {
					b.Errorf("an increment gave %s", reply)
					return
				}
				if least := acknowledged.Add(1); n%8 == 0 {
					text := user.tryRead(key)
					if got, _ := strconv.ParseInt(text, 10, 64); got < least || got > begun.Load() {
						b.Errorf("read %s, want %d to %d", text, least, begun.Load())
						return
					}
				}
			}
		})
	}
	stop = func() int64 {
		stopped.Store(true)
		running.Wait()
		return acknowledged.Load()
	}
	b.Cleanup(func() { stop() })
	return stop
}

func TestSplitCounters(t *testing.T) {
	eachOutageBed(t, func(bed *outageBed) {
		bed.etcd = testbed.Etcd(bed)
		bed.etcd.PutRouting(counterBed{bed}.routing(splitViews))
		for range 2 {
			bed.join(testbed.ProxyConfig{Etcd: bed.etcd.Addr, EtcdExtra: neverExpires})
		}
		commands := counterBed.memcachedCommands
		if bed.pool.Protocol == "redis" {
			commands = counterBed.redisCommands
		}
		b := counterBed{bed}
		b.spreads()
		commands(b)
		b.setsMeetSplits()
		b.losesAPart()
		b.survivesEdits()
	})
}

func (b counterBed) spreads() {
	const key = "views:{tagged}"
	b.users[0].write("1000", key)
	before, parts := b.split(key), b.parts(key)
	head := b.dial(b.owner(key)).tryRead(key)
	for i := range 60 {
		b.users[i%2].add(key)
	}
	b.expect(fmt.Sprint(before+60), key)
	if now := b.dial(b.owner(key)).tryRead(key); now != head || len(parts) != 3 {
		b.Errorf("the key went from %q to %q, with parts %v; want no change, and three parts", head, now, parts)
	}
	for server, name := range parts {
		if share, _ := strconv.Atoi(b.dial(server).tryRead(name)); share-1<<60 < 18 {
			b.Errorf("the part on %s took %d of 60 increments", server, share-1<<60)
		}
	}

	// The other proxy still knows the parts when each of these ends them.
	b.users[0].write("7", key)
	if got := b.users[1].add(key); got != "8" {
		b.Errorf("an increment after a set of 7 gave %s", got)
	}
	for server, name := range parts {
		if left := b.dial(server).tryRead(name); left != outageMiss {
			b.Errorf("a part is still %s after a set", left)
		}
	}
	b.split(key)
	b.users[0].write(outageMiss, key)
	b.expect(outageMiss, key)
	if got, want := b.users[1].add(key), map[string]string{"redis": "1", "memcached": outageMiss}[b.pool.Protocol]; got != want {
		b.Errorf("an increment after a delete gave %s, want %s", got, want)
	}
	for _, text := range []string{"words", "a" + splitHead} {
		b.users[0].write(text, key)
		if got := b.users[1].add(key); got != outageError {
			b.Errorf("an increment of %q gave %s", text, got)
		}
		b.expect(text, key)
	}
	b.users[0].write(outageMiss, key)
}

func (b counterBed) redisCommands() {
	const key = "views:r"
	c := b.users[0].redis
	n := b.split(key)
	c.Want(fmt.Sprint(n-5), "DECRBY", key, "5")
	c.Want("1", "EXISTS", key)
	c.Want("string", "TYPE", key)
	c.Want("-1", "TTL", key)
	c.Want("1", "DBSIZE")
	var keys []string
	for cursor := ""; cursor != "0"; {
		page := c.Do("SCAN", cmp.Or(cursor, "0")).Items
		for _, item := range page[1].Items {
			keys = append(keys, item.Text)
		}
		cursor = page[0].Text
	}
	if values := c.Do("MGET", key, "other", key).Items; !slices.Equal(keys, []string{key}) || values[0].Text != fmt.Sprint(n-5) || values[2].Text != values[0].Text {
		b.Errorf("SCAN gave %q and MGET %v, want one key of %d", keys, values, n-5)
	}
	b.parts(key)

	c.Want("1", "EXPIRE", key, "1000")
	n = b.split(key)
	for server, name := range b.parts(key) {
		if ttl, _ := strconv.Atoi(testbed.DialRedis(b, server).Do("TTL", name).String()); ttl < 900 || ttl > 1060 {
			b.Errorf("a part has %d s to live, and its counter 1000", ttl)
		}
	}
	c.Want("OK", "MULTI")
	c.Want("QUEUED", "INCR", key)
	c.Want("QUEUED", "TTL", key)
	if got := c.Do("EXEC").Items; len(got) != 2 || got[0].String() != fmt.Sprint(n+1) || len(got[1].String()) < 3 {
		b.Errorf("a transaction gave %v, want %d and a TTL", got, n+1)
	}
	c.Want(fmt.Sprint(b.split(key)), "EVAL", "return redis.call('GET', KEYS[1])", "1", key)
	c.Want(fmt.Sprint(b.split(key)), "GETSET", key, "0")
	c.Want(fmt.Sprint(b.split(key)+1<<40), "INCRBY", key, fmt.Sprint(1<<40))
	c.Want(fmt.Sprint(b.split(key)), "GETDEL", key)

	b.split(key)
	c.Want("OK", "WATCH", key)
	b.users[1].add(key)
	c.Want("OK", "MULTI")
	c.Want("QUEUED", "DEL", key)
	if reply := c.Do("EXEC"); !reply.Null {
		b.Errorf("EXEC gave %s after an increment of a watched counter", reply)
	}

	b.split(key)
	tracked := testbed.DialRedis(b, b.proxies[0].Addr("main"))
	tracked.Do("HELLO", "3")
	tracked.Want("OK", "CLIENT", "TRACKING", "ON")
	tracked.Want(b.users[0].tryRead(key), "GET", key)
	b.users[1].add(key)
	if push := tracked.Reply().String(); !strings.Contains(push, key) {
		b.Errorf("a client that caches the counter heard %s", push)
	}

	c.Want("OK", "SET", key, "9223372036854775707")
	for range 100 {
		c.Do("INCR", key)
	}
	if reply := c.Do("INCR", key); !strings.Contains(reply.Text, "overflow") {
		b.Errorf("an increment of the largest number gave %s", reply)
	}
	c.Want("1", "DEL", key)
}

func (b counterBed) memcachedCommands() {
	const key = "views:m"
	c := b.users[0].memcached
	want := func(want string, lines ...string) {
		b.Helper()
		if got := c.Do(lines...); got+"\r\n" != want {
			b.Errorf("%q gave %q, want %q", lines, got, want)
		}
	}
	want("NOT_FOUND\r\n", "incr "+key+" 1")
	want("STORED\r\n", "set "+key+" 9 1000 7", "1000000")
	want("100000\r\n", "decr "+key+" 900000") // the server pads it
	n := b.split(key)
	want(fmt.Sprintf("VALUE %[1]s 9 6\r\n%[2]d\r\nVALUE %[1]s 9 6\r\n%[2]d\r\nEND\r\n", key, n), "get "+key+" "+key)
	want(fmt.Sprintf("VA 6 s6 f9 k%s\r\n%d\r\n", key, n), "mg "+key+" s v f k")
	want(fmt.Sprintf("VA 6 Ox k%s\r\n%d\r\n", key, n+5), "ma "+key+" D5 v Ox k")
	want("NOT_STORED\r\n", "add "+key+" 0 0 1", "0")
	got := testbed.DialBinary(b, b.proxies[0].Addr("main")).Want(0, testbed.Count(0x05, key, 2, 0, 0)).Value
	if len(got) != 8 || binary.BigEndian.Uint64([]byte(got)) < 100002 {
		b.Errorf("a binary increment gave %x", got)
	}
	b.expect(fmt.Sprint(n+7), key)
	b.parts(key)

	token := strings.Fields(c.Do("gets " + key))[4]
	b.users[1].add(key)
	want("EXISTS\r\n", "cas "+key+" 0 0 1 "+token, "0")
	b.split(key)
	want("0\r\n", "decr "+key+" 2000000")
	if reply := strings.Fields(c.Do("mg " + key + " f t")); reply[1] != "f9" || len(reply[2]) < len("t900") {
		b.Errorf("the item is %q after two splits, want its flags and TTL", reply)
	}
	b.split(key)
	want("TOUCHED\r\n", "touch "+key+" -1")
	if got := b.users[1].add(key); got != outageMiss {
		b.Errorf("an increment after the expiry gave %s", got)
	}

	want("STORED\r\n", "set "+key+" 0 0 20", "18446744073709551516")
	for range 99 {
		b.users[0].add(key)
	}
	want("0\r\n", "incr "+key+" 1")
}

// setsMeetSplits has one client set a key that others keep splitting. A set that met a
// head would leave parts open, and the client's own increment would vanish into one.
func (b counterBed) setsMeetSplits() {
	const key, apart, step = "views:set", 1_000_000_000, 1_000_000
	var stopped atomic.Bool
	var running sync.WaitGroup
	defer running.Wait()
	defer stopped.Store(true)
	for i := range 2 {
		user := b.dial(b.proxies[i].Addr("main"))
		running.Go(func() {
			for !stopped.Load() {
				user.add(key)
			}
		})
	}
	round := 0
	b.proxies[0].UntilGrown("cacheproxy_counter_folds_total", 10, func() {
		round++
		b.users[0].write(fmt.Sprint(round*apart), key)
		for i := range 1 + round%30 {
			if user := b.users[i%2]; user.redis != nil {
				user.redis.Do("INCRBY", key, fmt.Sprint(step))
			} else {
				user.memcached.Do(fmt.Sprint("incr ", key, " ", step))
			}
		}
		if got, _ := strconv.Atoi(b.users[1].tryRead(key)); got/step != round*apart/step+1+round%30 {
			b.Fatalf("the counter is %d in round %d", got, round)
		}
	})

	// A command at the gate keeps a busy counter whole.
	table, _ := routing.Parse([]byte(b.routing()))
	b.users[0].write("0", "views:gated")
	owner := b.dial(b.owner("views:gated"))
	owner.write("1", string(table.Pool("main").AppendStoredName(nil, []byte("views:gated"), protocol.CounterGate)))
	for range 150 {
		b.users[0].add("views:gated")
	}
	if got := owner.tryRead("views:gated"); got != "150" {
		b.Errorf("a counter with a command at its gate is %q on its server", got)
	}

	// A split under way keeps a command waiting at the gate.
	own := func(role string) string {
		return string(table.Pool("main").AppendStoredName(nil, []byte("views:locked"), role))
	}
	owner = b.dial(b.owner("views:locked"))
	owner.write("1", own(protocol.CounterLock))
	running.Go(func() { b.users[0].tryWrite("views:locked", "5") })
	testbed.Eventually(b, "the set to reach the gate", func() bool { return owner.tryRead(own(protocol.CounterGate)) == "1" })
	if got := b.users[1].tryRead("views:locked"); got != outageMiss {
		b.Errorf("a set of %s passed the lock", got)
	}
	owner.write(outageMiss, own(protocol.CounterLock))
	testbed.Eventually(b, "the set to run", func() bool { return b.users[1].tryRead("views:locked") == "5" })
}

func (b counterBed) losesAPart() {
	const key = "views:lost"
	b.users[0].write("0", key)
	b.split(key)
	for server, name := range b.parts(key) {
		b.dial(server).write(outageMiss, name)
		break
	}
	b.expect(outageMiss, key)

	// A proxy dies when it has sealed one part.
	b.users[0].write("0", key)
	n := b.split(key)
	for server, name := range b.parts(key) {
		direct := b.dial(server)
		direct.write(direct.tryRead(name)+"x", name)
		break
	}
	for range 6 {
		b.users[1].add(key)
	}
	b.expect(fmt.Sprint(n+6), key)
}

func (b counterBed) survivesEdits() {
	const key, idle = "views:busy", "views:idle"
	b.users[0].write("0", idle)
	resting := fmt.Sprint(b.split(idle))
	stop := b.hammer(key)
	spreading := func() {
		for _, p := range b.proxies {
			p.UntilGrown(partIncrements, 20, func() {})
		}
	}
	spreading()
	b.pool.Servers = append(b.pool.Servers, b.gutter.Addr)
	b.edit(splitViews)
	spreading()
	b.edit(strings.Replace(splitViews, "16", "2", 1), "stampede: {fence: 2s}", `hot_keys: {pinned: ["`+key+`"]}`)
	testbed.Eventually(b, "two parts", func() bool {
		head := b.dial(b.owner(key)).tryRead(key)
		return strings.HasPrefix(head, splitHead) && strings.Count(head, ",") == 1
	})
	b.edit(`hot_keys: {pinned: ["` + key + `"]}`)
	if got := b.dial(b.owner(idle)).tryRead(idle); got != resting {
		b.Errorf("an idle counter is %q on its server once splitting is off, want %s", got, resting)
	}
	b.edit(splitViews)
	spreading()
	total := fmt.Sprint(stop())
	b.expect(total, key)

	// The sweep waits for a part's server.
	stuck := b.servers[slices.IndexFunc(b.servers, func(s *testbed.Server) bool { return s.Addr != b.owner(key) })]
	stuck.Pause()
	revision := b.etcd.PutRouting(b.routing())
	testbed.Eventually(b, "the sweep", func() bool { return strings.Contains(b.proxies[0].StatusText(), "made whole") })
	stuck.Resume()
	b.proxies[0].AwaitRevision(revision)
	b.proxies[1].AwaitRevision(revision)
	b.expect(total, key)
}
