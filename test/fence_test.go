package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	longFence    = "stampede: {fence: 1m}"
	fenceDropped = "cacheproxy_stampede_fence_dropped_total"
	fenceLoads   = "cacheproxy_stampede_fence_loads_total"
	fenceWaits   = "cacheproxy_stampede_fence_waits_total"
)

// add reports whether the value was stored.
func (c valueClient) add(key, value string) bool {
	if c.redis != nil {
		return c.redis.Do("SET", key, value, "NX").String() == "OK"
	}
	return c.memcached.Do(fmt.Sprintf("add %s 0 0 %d", key, len(value)), value) == "STORED"
}

// fenceStories are steps on one key. "is" looks without opening a load.
var fenceStories = map[string]string{
	"undisturbed":                "miss, set a, is a",
	"no miss":                    "set a, delete, set b, is b, set c, is c",
	"late set":                   "miss, delete, set old, absent, miss, set new, is new",
	"delete after the fill":      "miss, set a, delete, miss, set b, is b",
	"two late sets":              "miss, miss, delete, set old, absent, set old, absent",
	"two agree":                  "miss, miss, set a, set a, is a",
	"a fresh set comes first":    "miss, delete, miss, set new, set old, absent",
	"a miss that never sets":     "miss, miss, delete, set old, miss, set old, absent",
	"fresh loads outvote":        "miss, delete, miss, set new, miss, set new, miss, set new, is new, set old, absent",
	"writer sets first":          "miss, set new, set old, absent, miss, set new, is new",
	"writer sets last":           "miss, set old, set new, absent",
	"writer sets, two readers":   "miss, miss, set new, set old, set old, absent",
	"writer sets, then deletes":  "miss, set new, delete, set old, absent",
	"writer deletes, then sets":  "miss, delete, set new, set old, absent",
	"late add":                   "miss, delete, refused old, absent, miss, added new, is new",
	"late add after a set":       "miss, set new, refused old, is new",
	"a lock":                     "miss, added mine, refused yours, is mine, delete, added yours, is yours",
	"a lock with a load pending": "miss, miss, added mine, refused yours, is mine",
}

// tell runs a story, each step on a new connection and the next proxy.
func tell(t *testing.T, s valueStore, addrs []string, key, story string) {
	t.Helper()
	for i, step := range strings.Split(story, ", ") {
		c, ok := s.dial(addrs[i%len(addrs)]), true
		switch verb, value, _ := strings.Cut(step, " "); verb {
		case "miss":
			ok = c.get(key) == noValue
		case "set":
			c.set(key, value)
		case "delete":
			c.delete(key)
		case "invalidate":
			c.delete(value)
		case "added", "refused":
			ok = c.add(key, value) == (verb == "added")
		case "is":
			ok = c.get(key) == value
		case "absent":
			ok = c.redis != nil && c.redis.Do("EXISTS", key).String() == "0" || c.memcached != nil && c.memcached.Do("me "+key) == "EN"
		default:
			t.Fatalf("unknown step %q", step)
		}
		if !ok {
			t.Errorf("%s: step %d (%s) does not hold", story, i+1, step)
			return
		}
	}
}

func TestFenceAcrossThreeProxies(t *testing.T) {
	forEachValueStore(t, func(t *testing.T, s valueStore) {
		proxies := []*testbed.Proxy{s.proxy(longFence), s.proxy(longFence), s.proxy(longFence)}
		addrs := []string{proxies[0].Addr("main"), proxies[1].Addr("main"), proxies[2].Addr("main")}
		tell(t, s, addrs, "counted", "miss, delete, set old")
		if loads, dropped := proxies[0].Metric(fenceLoads), proxies[2].Metric(fenceDropped); loads != 1 || dropped != 1 {
			t.Errorf("counted %v loads and %v dropped sets", loads, dropped)
		}
		for name, story := range fenceStories {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				tell(t, valueStore{t, s.server, s.pool}, addrs, strings.ReplaceAll(name, " ", "_"), story)
			})
		}
		fenceKnowsConnections(t, s, addrs)
		if s.pool.Protocol == "redis" {
			fenceRedisCommands(t, testbed.DialRedis(t, addrs[0]), testbed.DialRedis(t, addrs[1]))
		} else {
			fenceMemcachedCommands(t, testbed.DialMemcached(t, addrs[0]), testbed.DialMemcached(t, addrs[1]))
			fenceBinaryCommands(t, testbed.DialBinary(t, addrs[0]), testbed.DialBinary(t, addrs[1]))
		}
	})
}

func fenceRedisCommands(t *testing.T, reader, writer *testbed.RedisConn) {
	say := func(c *testbed.RedisConn, lines ...string) {
		t.Helper()
		for i := 0; i < len(lines); i += 2 {
			for command := range strings.SplitSeq(lines[i], "; ") {
				c.Send(testbed.Command(strings.Fields(command)...))
			}
			c.Expect(strings.ReplaceAll(lines[i+1], " ", "\r\n") + "\r\n")
		}
	}
	for i, fill := range [][2]string{
		{"SET K v EX 100", "+OK"}, {"set K v keepttl", "+OK"}, {"SETEX K 100 v", "+OK"}, {"PSETEX K 100000 v", "+OK"}, {"MSET K v", "+OK"},
		{"GETSET K v", "$-1"}, {"SET K v GET", "$-1"}, {"SETNX K v", ":0"}, {"MSETNX K v Kb v", ":0"}, {"SET K v PX 100000 NX", "$-1"},
		{"MULTI; SET K 5; INCR K; EXEC", "+OK +QUEUED +QUEUED *2 +OK :6"},
		{"MULTI; PING; SETNX K v; EXEC", "+OK +QUEUED +QUEUED *2 +PONG :0"},
		{"WATCH K; MULTI; SET K v; EXEC", "+OK +OK +QUEUED *1 +OK"},
	} {
		for j, miss := range [][2]string{{"GET K", "$-1"}, {"GETEX K EX 9", "$-1"}, {"MGET Kc K", "*2 $-1 $-1"}, {"MULTI; GET K; EXEC", "+OK +QUEUED *1 $-1"}} {
			named := strings.NewReplacer(" K", fmt.Sprintf(" k%d.%d", i, j)).Replace
			change := [][2]string{{"UNLINK K Kd", ":0"}, {"MULTI; DEL K; EXEC", "+OK +QUEUED *1 :0"}, {"SET K new XX", "$-1"}, {"EVAL return(1) 1 K", ":1"}}[(i+j)%4]
			say(reader, named(miss[0]), miss[1])
			say(writer, named(change[0]), change[1])
			say(reader, named(fill[0]), fill[1], named("EXISTS K Kb"), ":0")
		}
	}
	say(reader, "MGET a b c", "*3 $-1 $-1 $-1")
	say(writer, "DEL b", ":0", "EXPIRE a 100", ":0")
	say(reader, "MSET a 1 b 2 c 3", "+OK", "MGET a b c", "*3 $1 1 $-1 $1 3")
	// A pipeline's steps keep their order, and a set that the server refuses is still refused.
	say(reader, "GET p; SET p 1; GET p; GET q; DEL q; SET q 1; EXISTS q", "$-1 +OK $1 1 $-1 :0 +OK :0")
	reader.Want("(error) ERR syntax error", "SET", "q", "1", "NX", "XX")
	reader.Want("(error) ERR invalid expire time in 'setex' command", "SETEX", "q", "0", "1")
	reader.Do("HELLO", "3")
	say(reader, "GET r; DEL r; SET r 1 NX", "_ :0 _")
	for _, key := range writer.Keys() {
		if strings.Contains(key, "fence:") {
			t.Fatalf("a client sees %s", key)
		}
	}
}

func fenceMemcachedCommands(t *testing.T, reader, writer *testbed.MemcachedConn) {
	say := func(c *testbed.MemcachedConn, lines ...string) {
		t.Helper()
		for i := 0; i < len(lines); i += 2 {
			c.Send(strings.ReplaceAll(lines[i], "; ", "\r\n") + "\r\n")
			c.Expect(strings.ReplaceAll(lines[i+1], "; ", "\r\n") + "\r\n")
		}
	}
	for i, fill := range [][2]string{
		{"set K 5 100 1; v", "STORED"}, {"set K 0 0 1 noreply; v; mn", "MN"}, {"add K 0 0 1; v", "NOT_STORED"},
		{"ms K 1 T100 k O7; v", "HD kK O7"}, {"ms K 1 q; v; mn", "MN"}, {"ms K 1 ME O7 k q; v", "NS O7 kK"},
	} {
		for j, miss := range [][2]string{{"gets K", "END"}, {"gat 100 K", "END"}, {"get Kc K", "END"}, {"mg K v q; mn", "MN"}, {"mg K N30", "HD W"}} {
			named := strings.NewReplacer("K", fmt.Sprintf("k%d.%d", i, j)).Replace
			say(reader, named(miss[0]), miss[1])
			writer.Do(named([]string{"md K", "incr K 1", "touch K -1", "md K I", "delete K"}[j]))
			say(reader, named(fill[0]), named(fill[1]), named("me K"), "EN")
		}
	}
	say(reader, "get a b c", "END")
	say(writer, "delete b", "NOT_FOUND", "touch a 100", "NOT_FOUND")
	say(reader, "set a 0 0 1; 1; set b 0 0 1; 2; get a b", "STORED; STORED; VALUE a 0 1; 1; END")
	say(reader, "mg YSBi b v; md YSBi b; ms YSBi 1 b; v; mg YSBi b v", "EN; NF; HD; EN")
}

func fenceBinaryCommands(t *testing.T, reader, writer *testbed.BinaryConn) {
	t.Helper()
	const stored, notFound, exists = 0, 1, 2
	for _, key := range []string{"binary", "with a space"} {
		for opcode, answer := range map[byte]uint16{testbed.OpSet: stored, testbed.OpAdd: exists} {
			key := fmt.Sprint(key, opcode)
			reader.Want(notFound, testbed.Packet{Opcode: testbed.OpGet, Key: key})
			writer.Want(notFound, testbed.Packet{Opcode: testbed.OpDelete, Key: key})
			reader.Want(answer, testbed.Store(opcode, key, "old", 0, 100))
			reader.Want(notFound, testbed.Packet{Opcode: testbed.OpGet, Key: key})
			reader.Want(stored, testbed.Store(opcode, key, "new", 0, 100))
			writer.WantValue(key, "new")
		}
	}
}

// In these, each reader misses and sets on a connection of its own, and other clients come between.
func fenceKnowsConnections(t *testing.T, s valueStore, addrs []string) {
	for i, story := range []string{
		"set new, delete, miss", "delete, set new, miss", "set new, set newer, miss", "set new, delete, miss, miss",
	} {
		for _, key := range []string{fmt.Sprint("slow set ", i), fmt.Sprint("slow add ", i)} {
			key = strings.ReplaceAll(key, " ", "_")
			slow := s.dial(addrs[0])
			slow.want(key, noValue)
			if tell(t, s, addrs, key, story); strings.Contains(key, "set") {
				slow.set(key, "old")
			} else {
				slow.add(key, "old")
			}
			tell(t, s, addrs, key, "absent")
		}
	}
	// One connection fills a key again and again.
	reader := s.dial(addrs[0])
	for _, value := range []string{"a", "b", "c"} {
		reader.want("refilled", noValue)
		reader.set("refilled", value)
		reader.set("refilled", value)
		tell(t, s, addrs, "refilled", "is "+value+", delete")
	}
}

func TestFenceOutlivesItsRecords(t *testing.T) {
	forEachValueStore(t, func(t *testing.T, s valueStore) {
		addrs := []string{s.proxy(longFence).Addr("main")}
		slow, server := s.dial(addrs[0]), s.dial(s.server.Addr)
		for i, story := range []string{"delete", "delete, miss"} {
			key := fmt.Sprint("k", i)
			slow.want(key, noValue)
			server.flush() // as a restart or an eviction would
			tell(t, s, addrs, key, story)
			slow.set(key, "old")
			tell(t, s, addrs, key, "absent")
		}
		tell(t, s, addrs, "k0", "miss, set new, is new")
		if server.redis != nil { // one this large is not listed whole
			server.redis.Do("EVAL", "for i = 1, 2100 do redis.call('SET', i, 1) end", "0")
			slow.redis.Want("2101", "DBSIZE")
		}
	})
}
