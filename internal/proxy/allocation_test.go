//go:build linux && !portable

package proxy_test

import (
	"bytes"
	"io"
	"runtime"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/hotkey/combine"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/fence"
	"github.com/cacheproxy/cacheproxy/internal/proxy"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// allocationsPerRound counts for the whole process, since the loop has its own
// goroutine. Dividing drops the few that the runtime makes by itself.
func allocationsPerRound(t *testing.T, conn *testbed.Conn, request, want string) uint64 {
	t.Helper()
	const rounds = 1000
	out, expected, got := []byte(request), []byte(want), make([]byte, len(want))
	var before, after runtime.MemStats
	for round := -10; round < rounds; round++ {
		if round == 0 {
			runtime.ReadMemStats(&before)
		}
		if _, err := conn.Write(out); err != nil {
			t.Fatal(err)
		}
		if _, err := io.ReadFull(conn, got); err != nil || !bytes.Equal(got, expected) {
			t.Fatalf("got %q, error %v", got, err)
		}
	}
	runtime.ReadMemStats(&after)
	return (after.Mallocs - before.Mallocs) / rounds
}

func TestRedisGetAndSetAllocateNothing(t *testing.T) {
	pool := testbed.RedisPool("main", testbed.Redis(t).Addr, testbed.Redis(t).Addr)
	request := testbed.Command("SET", "a", "1") + testbed.Command("GET", "a") + testbed.Command("MGET", "a", "b", "c", "d")
	for _, slowLog := range []proxy.SlowLog{{}, {Threshold: time.Minute}} {
		conn := testbed.Dial(t, serve(t, pool, slowLog))
		if n := allocationsPerRound(t, conn, request, "+OK\r\n$1\r\n1\r\n*4\r\n$1\r\n1\r\n$-1\r\n$-1\r\n$-1\r\n"); n > 0 {
			t.Errorf("%d allocations a round, with slow log %+v", n, slowLog)
		}
	}
}

func TestMemcachedGetAndSetAllocateNothing(t *testing.T) {
	pool := testbed.MemcachedPool("pages", testbed.Memcached(t).Addr, testbed.Memcached(t).Addr)
	conn := testbed.Dial(t, serve(t, pool, proxy.SlowLog{}))
	const hit = "VALUE a 0 1\r\n1\r\nEND\r\n"
	if n := allocationsPerRound(t, conn, "set a 0 0 1\r\n1\r\nget a\r\nget a b c d\r\n", "STORED\r\n"+hit+hit); n > 0 {
		t.Errorf("%d allocations a round", n)
	}
}

func TestBinaryGetAndSetAllocateNothing(t *testing.T) {
	// Without CAS tokens, every round draws the same bytes.
	pool := testbed.MemcachedPool("pages", testbed.Memcached(t, "-C").Addr, testbed.Memcached(t, "-C").Addr)
	conn := testbed.Dial(t, serve(t, pool, proxy.SlowLog{}))
	const flags = "\x00\x00\x00\x07"
	request := testbed.Packets(testbed.Store(testbed.OpSet, "a", "1", 7, 1000), testbed.Packet{Opcode: testbed.OpGet, Key: "a"},
		testbed.Packet{Opcode: testbed.OpGetKQ, Key: "b"}, testbed.Packet{Opcode: testbed.OpGetKQ, Key: "a"}, testbed.Packet{Opcode: testbed.OpNoOp})
	var want []byte
	for _, response := range []testbed.Packet{
		{Opcode: testbed.OpSet},
		{Opcode: testbed.OpGet, Extras: flags, Value: "1"},
		{Opcode: testbed.OpGetKQ, Extras: flags, Key: "a", Value: "1"},
		{Opcode: testbed.OpNoOp},
	} {
		want = append(append(want, 0x81), testbed.Packets(response)[1:]...)
	}
	if n := allocationsPerRound(t, conn, request, string(want)); n > 0 {
		t.Errorf("%d allocations a round", n)
	}
}

func TestHitsBehindAFenceAllocateNothing(t *testing.T) {
	const fenced = "stampede: {fence: 2s}"
	conn := testbed.Dial(t, serve(t, testbed.RedisPool("main", testbed.Redis(t).Addr).With(fenced), proxy.SlowLog{}, fence.New()))
	conn.Send(testbed.Command("SET", "a", "1"))
	conn.Expect("+OK\r\n")
	if n := allocationsPerRound(t, conn, testbed.Command("GET", "a")+testbed.Command("MGET", "a", "a"), "$1\r\n1\r\n*2\r\n$1\r\n1\r\n$1\r\n1\r\n"); n > 0 {
		t.Errorf("%d allocations a round on Redis", n)
	}
	conn = testbed.Dial(t, serve(t, testbed.MemcachedPool("main", testbed.Memcached(t).Addr).With(fenced), proxy.SlowLog{}, fence.New()))
	conn.Send("set a 0 0 1\r\n1\r\n")
	conn.Expect("STORED\r\n")
	if n := allocationsPerRound(t, conn, "get a\r\nmg a v\r\n", "VALUE a 0 1\r\n1\r\nEND\r\nVA 1\r\n1\r\n"); n > 0 {
		t.Errorf("%d allocations a round on memcached", n)
	}
}

func TestCombiningAllocatesNothing(t *testing.T) {
	conn := testbed.Dial(t, serve(t, testbed.MemcachedPool("main", testbed.Memcached(t).Addr).With("hot_keys: {min_rate: 1}"), proxy.SlowLog{}, combine.New()))
	const set, hit = "set a 0 0 1\r\n1\r\n", "VALUE a 0 1\r\n1\r\nEND\r\n"
	if n := allocationsPerRound(t, conn, set+"get a\r\n"+set+"incr a 1\r\nincr a 1\r\n", "STORED\r\n"+hit+"STORED\r\n2\r\n3\r\n"); n > 0 {
		t.Errorf("%d allocations a round", n)
	}
}
