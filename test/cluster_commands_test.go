package e2e

import (
	"strconv"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestClusterServesStatefulCommands(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	proxy := c.proxy("timeout: 10s")
	run := func(name string, test func(t *testing.T, dial func() *testbed.RedisConn)) {
		t.Run(name, func(t *testing.T) {
			test(t, func() *testbed.RedisConn { return testbed.DialRedis(t, proxy.Addr("main")) })
		})
	}

	// First, since a pattern is closed when the proxy learns that slots have moved.
	run("a pattern hears each message once", func(t *testing.T, dial func() *testbed.RedisConn) {
		subscriber, publisher := dial(), dial()
		subscriber.Want("[psubscribe news* 1]", "PSUBSCRIBE", "news*")
		for i := range 30 {
			channel := keyOn(i%3, "news")
			publisher.Want("1", "PUBLISH", channel, strconv.Itoa(i))
			if got, want := subscriber.Reply().String(), "[pmessage news* "+channel+" "+strconv.Itoa(i)+"]"; got != want {
				t.Fatalf("got %s, want %s", got, want)
			}
		}
	})

	run("a transaction is split by slot", func(_ *testing.T, dial func() *testbed.RedisConn) {
		client, a, b, far := dial(), keyOn(0, "a"), keyOn(0, "b"), keyOn(1, "a")
		client.Send(testbed.Command("MULTI") + testbed.Command("MSET", a, "1", b, "2", far, "3") + testbed.Command("INCR", b) + testbed.Command("EXEC"))
		client.Expect("+OK\r\n+QUEUED\r\n+QUEUED\r\n*2\r\n+OK\r\n:3\r\n")
		client.Want("[1 3 3]", "MGET", a, b, far)
	})

	run("transactions and scripts follow a slot", func(_ *testing.T, dial func() *testbed.RedisConn) {
		client, key := dial(), keyOn(0, "moving")
		digest := client.Do("SCRIPT", "LOAD", "return redis.call('INCR', KEYS[1])").Text
		total := 0
		increment := func() {
			client.Want(strconv.Itoa(total+1), "EVALSHA", digest, "1", key)
			client.Want("OK", "MULTI")
			client.Want("QUEUED", "INCR", key)
			total += 2
			client.Want("["+strconv.Itoa(total)+"]", "EXEC")
		}
		increment()
		m := c.beginMigration(key, 0, 1)
		m.move(key)
		increment()
		m.finish()
		increment()
	})

	run("a watch ends when its key moves", func(t *testing.T, dial func() *testbed.RedisConn) {
		client, key := dial(), keyOn(0, "watched")
		commits := func(meanwhile func()) bool {
			client.Want("OK", "WATCH", key)
			meanwhile()
			client.Want("OK", "MULTI")
			client.Want("QUEUED", "INCR", key)
			reply := client.Do("EXEC")
			if reply.IsError() {
				t.Fatal(reply)
			}
			return !reply.Null
		}
		if !commits(func() {}) {
			t.Fatal("an undisturbed transaction was aborted")
		}
		m := c.beginMigration(key, 0, 2)
		if commits(func() { m.move(key); dial().Want("2", "INCR", key) }) || commits(func() { dial().Want("3", "INCR", key) }) {
			t.Fatal("a transaction missed a write to its watched key")
		}
		m.finish()
		testbed.Eventually(t, "a transaction on the new server", func() bool { return commits(func() {}) })
		client.Want("4", "GET", key)
	})

	run("a blocked command follows its slot", func(t *testing.T, dial func() *testbed.RedisConn) {
		client, key := dial(), keyOn(0, "jobs")
		client.Send(testbed.Command("BLPOP", key, "0"))
		awaitBlocked(t, c.nodes[0], 1)
		c.beginMigration(key, 0, 1).finish()
		dial().Want("1", "RPUSH", key, "job")
		if got, want := client.Reply().String(), "["+key+" job]"; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	})

	run("a channel's subscribers are closed when its slot moves", func(t *testing.T, dial func() *testbed.RedisConn) {
		sharded, pattern, spared, late, publisher := dial(), dial(), dial(), dial(), dial()
		moving, staying := keyOn(0, "chat"), keyOn(0, "room")
		sharded.Want("[ssubscribe "+moving+" 1]", "SSUBSCRIBE", moving)
		pattern.Want("[psubscribe * 1]", "PSUBSCRIBE", "*")
		spared.Want("[ssubscribe "+staying+" 1]", "SSUBSCRIBE", staying)
		c.beginMigration(moving, 0, 2).finish()
		late.Want("[ssubscribe "+moving+" 1]", "SSUBSCRIBE", moving)
		sharded.ExpectClosed()
		pattern.ExpectClosed()
		for channel, subscriber := range map[string]*testbed.RedisConn{moving: late, staying: spared} {
			publisher.Want("1", "SPUBLISH", channel, "hi")
			wantNext(t, subscriber, "[smessage "+channel+" hi]")
		}
	})
}
