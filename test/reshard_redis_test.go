package e2e

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A queue's scripts declare one key, and make up the names of the jobs' own.
const (
	addJobScript = `local id = redis.call('INCR', KEYS[1] .. 'id')
redis.call('HSET', KEYS[1] .. id, 'data', 'job ' .. id)
redis.call('LPUSH', KEYS[1] .. 'wait', id)
redis.call('XADD', KEYS[1] .. 'events', '*', 'added', id)
return id`
	takeJobScript = `local id = redis.call('RPOP', KEYS[1] .. 'wait')
if not id then return '' end
local data = redis.call('HGET', KEYS[1] .. id, 'data')
redis.call('DEL', KEYS[1] .. id)
return data or 'no data'`
)

// keepDoing repeats work on a connection of its own, and returns how to stop it.
func (b *reshardBed) keepDoing(addr string, work func(do func(args ...string) testbed.Reply)) (stop func()) {
	c := testbed.DialRedis(b, addr)
	var stopped atomic.Bool
	var done sync.WaitGroup
	done.Go(func() {
		for !stopped.Load() {
			work(func(args ...string) testbed.Reply {
				reply, err := c.Try(args...)
				if err != nil || reply.IsError() {
					b.Errorf("%s: %v, %v", args[0], reply, err)
					stopped.Store(true)
				}
				return reply
			})
			time.Sleep(loadPause)
		}
	})
	stop = func() { stopped.Store(true); done.Wait() }
	b.Cleanup(stop)
	return stop
}

func TestReshardLosesNoJobOfAScriptedQueueOrAConsumerGroup(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	const patient, backlog = "timeout: 10s", 200
	b.await(b.put(b.pool(3, patient)))
	var names []string
	for i := range 50 {
		names = append(names, fmt.Sprintf("{q%d}:", i))
	}
	queue, c := b.movingTo(b.pool(4), names)[0], testbed.DialRedis(t, b.addr(0))
	c.Want("OK", "XGROUP", "CREATE", queue+"events", "g", "0", "MKSTREAM")
	for range backlog {
		c.Do("EVAL", addJobScript, "1", queue)
	}
	var taken, read int
	stopWorker := b.keepDoing(b.addr(0), func(do func(...string) testbed.Reply) {
		do("EVAL", addJobScript, "1", queue)
		if taken++; do("EVAL", takeJobScript, "1", queue).Text != fmt.Sprint("job ", taken) {
			t.Errorf("job %d is lost, or has no data", taken)
		}
	})
	stopConsumer := b.keepDoing(b.addr(1), func(do func(...string) testbed.Reply) {
		for _, stream := range do("XREADGROUP", "GROUP", "g", "c", "COUNT", "1", "BLOCK", "20", "STREAMS", queue+"events", ">").Items {
			entry := stream.Items[1].Items[0].Items
			if read++; entry[1].Items[1].Text != strconv.Itoa(read) || do("XACK", queue+"events", "g", entry[0].Text).Text != "1" {
				t.Errorf("event %d came as %v, or was not pending", read, entry)
			}
		}
	})
	b.await(b.put(b.pool(4, patient)))
	b.await(b.put(b.pool(3, patient)))
	stopWorker()
	stopConsumer()
	c.Want(strconv.Itoa(backlog), "LLEN", queue+"wait")
	c.Want(strconv.Itoa(backlog+3), "DBSIZE")
	c.Want("[]", "XPENDING", queue+"events", "g", "-", "+", "1")
}

// aloneOn is a proxy with a routing file, on the first n of some servers.
func aloneOn(t *testing.T, n int, servers ...*testbed.Server) (*reshardBed, *testbed.Proxy) {
	b := &reshardBed{T: t, speaks: protocol.Redis, servers: servers}
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(b.pool(n, "timeout: 20s"))})
	b.proxies = []*testbed.Proxy{p, p}
	return b, p
}

func TestReshardToARedisWithoutRoomIsRejected(t *testing.T) {
	t.Parallel()
	b, p := aloneOn(t, 1, testbed.Redis(t), testbed.Redis(t, "--maxmemory", "3mb", "--maxmemory-policy", "allkeys-lru"))
	keys, value := reshardKeys("k", 600), strings.Repeat("v", 10<<10)
	b.write(b.addr(0), keys, value)
	p.WriteRouting(testbed.Routing(b.pool(2, "reshard: move")))
	b.awaitRejection(`server "s1": keys cannot move: it has no room`)
	b.want(b.addr(0), keys, value)
	testbed.DialRedis(t, b.servers[1].Addr).Want("[]", "KEYS", protocol.ReservedPrefix+"move:*")
}

func TestReshardMovesALargeHashThatNeverRests(t *testing.T) {
	t.Parallel()
	b, p := aloneOn(t, 1, testbed.Redis(t), testbed.Redis(t))
	key, c := b.movingTo(b.pool(2), reshardKeys("h", 20))[0], testbed.DialRedis(t, b.addr(0))
	c.Do("EVAL", "for i = 1, 10000 do redis.call('HSET', KEYS[1], i, string.rep('v', 1000)) end", "1", key)
	writes := 0
	stop := b.keepDoing(b.addr(0), func(do func(...string) testbed.Reply) {
		if writes++; do("HINCRBY", key, "n", "1").Text != strconv.Itoa(writes) {
			t.Errorf("write %d met another count", writes)
		}
	})
	p.SetRouting(testbed.Routing(b.pool(2, "reshard: move")))
	stop()
	c.Want("10001", "HLEN", key)
	c.Want(strconv.Itoa(writes), "HGET", key, "n")
	testbed.DialRedis(t, b.servers[0].Addr).Want("0", "EXISTS", key)
}

func TestKeylessScriptsAndListingsWaitForTheSwitch(t *testing.T) {
	t.Parallel()
	b, p := aloneOn(t, 2, testbed.Redis(t), testbed.Redis(t))
	keys, c := reshardKeys("k", 5000), testbed.DialRedis(t, b.addr(0))
	b.write(b.addr(0), keys, "v")

	// The first server gives way to a third, whose first round and last copies are held up.
	check := []byte(testbed.Command("GET", protocol.ReservedPrefix+"move:fence") + testbed.Command("INFO"))
	copying, endCopying := context.WithCancel(t.Context())
	holding, endHold := context.WithCancel(t.Context())
	var rounds, heldRounds atomic.Int64
	added := testbed.Rewrite(t, testbed.Redis(t).Addr, func(piece []byte) []byte {
		if bytes.HasPrefix(piece, check) { // a mark follows
			rounds.Add(1)
			if <-copying.Done(); p.Metric("cacheproxy_reshard_phase", "phase="+string(plan.PhaseHold)) == 1 {
				heldRounds.Add(1)
				<-holding.Done()
			}
		}
		return piece
	})
	next := b.pool(2, "reshard: move", "placement: rendezvous", "timeout: 20s")
	next.Servers = append(next.Servers, added)
	p.WriteRouting(testbed.Routing(next))
	testbed.Eventually(t, "the first pass", func() bool { return rounds.Load() > 0 })
	c.Want("5000", "DBSIZE")
	if found := scanWholePool(c, "0", "COUNT", "1000"); len(found) != len(keys) {
		t.Errorf("SCAN gave %d keys", len(found))
	}

	endCopying()
	testbed.Eventually(t, "the hold", func() bool { return heldRounds.Load() > 0 })
	scripted := testbed.DialRedis(t, b.addr(0))
	scripted.Send(testbed.Command("EVAL", "return redis.call('PUBLISH', 'ran', '')", "0"))
	c.Send(testbed.Command("DBSIZE"))
	testbed.DialRedis(t, b.addr(0)).Want("PONG", "PING")
	ran := slices.ContainsFunc(b.servers, func(s *testbed.Server) bool {
		return strings.Contains(testbed.DialRedis(t, s.Addr).Do("INFO", "commandstats").Text, "cmdstat_publish")
	})
	if endHold(); ran {
		t.Error("a script with no keys ran in the hold")
	}
	scripted.Expect(":0\r\n")
	c.Expect(":5000\r\n")
}
