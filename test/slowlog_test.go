package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

type slowLine struct{ Msg, Total, Queue, Backend, Command, Pool, Server, Key, Failure string }

func slowLines(t *testing.T, proxy *testbed.Proxy) (lines []slowLine) {
	t.Helper()
	for text := range strings.Lines(proxy.Log()) {
		var line slowLine
		if json.Unmarshal([]byte(text), &line) == nil && line.Msg == "slow request" {
			lines = append(lines, line)
		}
	}
	return lines
}

func TestSlowLogSeparatesQueueTimeFromBackendTime(t *testing.T) {
	t.Parallel()
	// A new client may wait for 32 replies, so the 33rd request waits in the proxy.
	const window, stall = 32, 200 * time.Millisecond
	redis := testbed.Redis(t)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(testbed.RedisPool("main", redis.Addr)), Extra: "slow_log: 200ms"})
	c := testbed.DialRedis(t, proxy.Addr("main"))
	redis.Pause()
	c.Send(strings.Repeat(testbed.Command("SET", "sent", "a-secret-value"), window) + testbed.Command("GET", "queued\x1b[2J"+strings.Repeat("k", 200)))
	proxy.AwaitMetric(window, "cacheproxy_server_requests_total")
	time.Sleep(stall)
	redis.Resume()
	c.Expect(strings.Repeat("+OK\r\n", window) + "$-1\r\n")

	lines := slowLines(t, proxy)
	if len(lines) != window+1 {
		t.Fatalf("%d slow requests, want %d", len(lines), window+1)
	}
	duration := func(text string) time.Duration {
		d, err := time.ParseDuration(text)
		if err != nil {
			t.Fatal(err)
		}
		return d
	}
	sent, queued := lines[0], lines[window]
	if duration(sent.Queue) != 0 || duration(sent.Backend) < stall || sent.Command != "set" || sent.Key != "sent" || sent.Pool != "main" || sent.Server != "s0" {
		t.Errorf("the request that the server kept waiting: %+v", sent)
	}
	if duration(queued.Queue) < stall || duration(queued.Queue)+duration(queued.Backend) != duration(queued.Total) {
		t.Errorf("the request that the proxy kept waiting: %+v", queued)
	}
	if want := `queued\x1b[2J` + strings.Repeat("k", 118) + "..."; queued.Key != want {
		t.Errorf("key %q, want %q", queued.Key, want)
	}
	if strings.Contains(proxy.Log(), "a-secret-value") {
		t.Error("a value is in the log")
	}
}

func TestSlowLogNamesTheServerThatHeldUpASplitCommand(t *testing.T) {
	t.Parallel()
	quick, stuck := testbed.Redis(t), testbed.Redis(t)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(testbed.RedisPool("main", stuck.Addr, quick.Addr).With("timeout: 1s")), Extra: "slow_log: 900ms",
	})
	c := testbed.DialRedis(t, proxy.Addr("main"))
	mget := []string{"MGET"}
	for i := range 20 {
		mget = append(mget, fmt.Sprint("key", i))
	}
	c.Do(mget...)
	stuck.Pause()
	c.Do(mget...)
	if lines := slowLines(t, proxy); len(lines) != 1 || lines[0].Server != "s0" || lines[0].Failure != "timeout" {
		t.Errorf("got %+v, want one timeout on s0", lines)
	}
}

func TestLogsAreRateLimited(t *testing.T) {
	t.Parallel()
	const requests, perSecond = 3000, 100
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(testbed.RedisPool("main", testbed.Redis(t).Addr)), Extra: "slow_log: 1ns"})
	c := testbed.DialRedis(t, proxy.Addr("main"))
	start := time.Now()
	c.Send(strings.Repeat(testbed.Command("GET", "k"), requests))
	c.Expect(strings.Repeat("$-1\r\n", requests))
	allowed := perSecond * (1 + int(time.Since(start).Seconds()))

	written, dropped := len(slowLines(t, proxy)), int(proxy.Metric("cacheproxy_log_lines_dropped_total"))
	if written < perSecond || written > allowed || written+dropped != requests {
		t.Errorf("%d lines written and %d dropped, want at most %d of %d", written, dropped, allowed, requests)
	}
}
