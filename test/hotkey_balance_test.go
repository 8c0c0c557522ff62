package e2e

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/bench/skew"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A balanceRig is a proxy whose servers' commands are counted.
type balanceRig struct {
	t        *testing.T
	protocol string
	servers  []string
	proxy    *testbed.Proxy
	conns    []*testbed.Conn
	stored   map[int]string
}

func newBalanceRig(t *testing.T, speaks string, servers, connections int, settings ...string) *balanceRig {
	r := &balanceRig{t: t, protocol: speaks, stored: map[int]string{}}
	for range servers {
		r.servers = append(r.servers, testbed.Cache(t, protocol.Name(speaks)).Addr)
	}
	// With so low a min_rate a key is hot by its share of the load alone, however
	// slow the machine.
	pool := testbed.Pool{Name: "main", Protocol: speaks, Servers: r.servers, Settings: settings}.
		With("hot_keys: {mode: copy, min_rate: 1}")
	r.proxy = testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool)})
	for range connections {
		r.conns = append(r.conns, testbed.Dial(t, r.proxy.Addr("main")))
	}
	return r
}

func balanceKey(number int) string { return "key:" + strconv.Itoa(number) }

func (r *balanceRig) store(number int, value string) {
	r.stored[number] = value
	if r.protocol == "redis" {
		(&testbed.RedisConn{Conn: r.conns[0]}).Want("OK", "SET", balanceKey(number), value)
	} else {
		(&testbed.MemcachedConn{Conn: r.conns[0]}).Set(balanceKey(number), value)
	}
}

func (r *balanceRig) spellRead(number int) (request, reply string) {
	key := balanceKey(number)
	value, found := r.stored[number]
	switch {
	case r.protocol == "redis" && found:
		return testbed.Command("GET", key), fmt.Sprintf("$%d\r\n%s\r\n", len(value), value)
	case r.protocol == "redis":
		return testbed.Command("GET", key), "$-1\r\n"
	case found:
		return "get " + key + "\r\n", fmt.Sprintf("VALUE %s 0 %d\r\n%s\r\nEND\r\n", key, len(value), value)
	}
	return "get " + key + "\r\n", "END\r\n"
}

// read sends a pipeline on every connection at once, and checks each reply.
func (r *balanceRig) read(pipeline int, draw func() int) {
	replies := make([]strings.Builder, len(r.conns))
	for i, conn := range r.conns {
		var requests strings.Builder
		for range pipeline {
			request, reply := r.spellRead(draw())
			requests.WriteString(request)
			replies[i].WriteString(reply)
		}
		conn.Send(requests.String())
	}
	for i, conn := range r.conns {
		conn.Expect(replies[i].String())
	}
}

// awaitBalance repeats a round of load until, over the last window rounds, the
// busiest server ran at most limit times the mean of the commands.
func (r *balanceRig) awaitBalance(limit float64, window int, round func()) {
	r.t.Helper()
	var history []skew.Counts
	for deadline := time.Now().Add(testbed.Patience); ; round() {
		counts, err := skew.Count(r.protocol, r.servers)
		if err != nil {
			r.t.Fatal(err)
		}
		if history = append(history, counts); len(history) <= window {
			continue
		}
		recent := counts.Since(history[len(history)-1-window])
		summary := fmt.Sprintf("after %d rounds the busiest server ran %d commands, %.3f times the mean: %v",
			len(history)-1, slices.Max(recent), recent.BusiestOverMean(), recent)
		if recent.BusiestOverMean() <= limit {
			r.t.Log(summary)
			return
		}
		if time.Now().After(deadline) {
			_, hot := r.proxy.Get("/v1/hotkeys")
			r.t.Fatalf("%s\nwant at most %.2f; hot keys: %.4000s", summary, limit, hot)
		}
	}
}

func TestViralKeyLeavesShardsEven(t *testing.T) {
	const (
		roundReads = 8000
		storedKeys = 50 // the rest miss, which costs a server a command just the same
	)
	for _, test := range []struct {
		name, protocol      string
		connections, window int // a window long enough for chance to be well inside the limit
		limit               float64
		settings            []string
	}{
		{"redis, one connection", "redis", 1, 5, 1.15, nil},
		{"memcached, many connections", "memcached", 20, 5, 1.15, nil},
		{"redis, near cache", "redis", 20, 12, 1.05, []string{"near_cache: {ttl: 1s}"}},
	} {
		t.Run(test.name, func(t *testing.T) {
			t.Parallel()
			rig := newBalanceRig(t, test.protocol, skew.Shards, test.connections, test.settings...)
			rig.store(skew.Viral, "viral")
			for key := range storedKeys {
				rig.store(key, fmt.Sprintf("%05d", key))
			}
			draw := skew.Draw(1, skew.ViralPercent)
			rig.awaitBalance(test.limit, test.window, func() { rig.read(roundReads/test.connections, draw) })
		})
	}
}

func TestOftenRewrittenKeyStaysSpread(t *testing.T) {
	const (
		servers       = 4
		writesASecond = 30
		busiestShare  = 0.6
		// Reads that arrive together share one command, so it takes many pipelines to
		// outweigh a write. A slow machine writes less often rather than send fewer.
		connections, pipeline, leastPipelines = 8, 4, 20
	)
	for _, protocol := range []string{"redis", "memcached"} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			rig := newBalanceRig(t, protocol, servers, connections)
			version := 0
			rig.awaitBalance(busiestShare*servers, writesASecond, func() {
				next := time.Now().Add(time.Second / writesASecond)
				version++
				rig.store(skew.Viral, strconv.Itoa(version))
				for sent := 0; sent < leastPipelines || time.Now().Before(next); sent++ {
					rig.read(pipeline, func() int { return skew.Viral })
				}
			})
		})
	}
}
