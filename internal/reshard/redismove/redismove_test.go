package redismove

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A bed has every key move from one server to another, but those that start with "stays".
type bed struct {
	*testing.T
	from, to *testbed.RedisConn
	pool     *routing.Pool
	newPool  *routing.Pool // the destination's, if it has another
	mover    Mover
	detached error
}

// inPieces makes a key of a few KiB a large one.
var inPieces = Mover{sizes{whole: 2 << 10, batch: 1 << 10}}

func newBed(t *testing.T, destinationArgs ...string) *bed {
	t.Parallel()
	from, to := testbed.Redis(t).Addr, testbed.Redis(t, destinationArgs...).Addr
	pool := &routing.Pool{Protocol: protocol.Redis, Servers: []routing.Server{{Name: "old", Address: from}, {Name: "new", Address: to}}}
	return &bed{T: t, from: testbed.DialRedis(t, from), to: testbed.DialRedis(t, to), pool: pool, mover: New()}
}

func (b *bed) place(server int) routing.Place {
	if server == 1 && b.newPool != nil {
		return routing.Place{Pool: b.newPool, Server: server}
	}
	return routing.Place{Pool: b.pool, Server: server}
}

// through puts a relay in front of the destination.
func (b *bed) through(edit func(piece []byte) []byte) {
	b.pool.Servers[1].Address = testbed.Rewrite(b, b.pool.Servers[1].Address, edit)
}

func (b *bed) try() (*Attempt, error) {
	moves := func(_ *diff.Node, key []byte) bool { return !bytes.HasPrefix(key, []byte("stays")) }
	a := b.mover.Follow(move.Work{
		Sources:      []move.Server{{Node: &diff.Node{}, Place: b.place(0)}},
		Destinations: []move.Server{{Node: &diff.Node{}, Place: b.place(1)}},
		Leaves:       func(node *diff.Node, key []byte) (int, bool) { return 0, moves(node, key) },
		Arrives:      moves, AtOnce: 1, Batch: maxBatch,
		Pace:          func(context.Context, *diff.Node, int, int) error { return nil },
		CheckAttached: func() error { return b.detached },
	})
	b.Cleanup(a.Close)
	if err := a.Open(b.Context()); err != nil {
		return nil, err
	}
	return a, a.Fill(b.Context())
}

func (b *bed) fill() *Attempt {
	b.Helper()
	a, err := b.try()
	if err != nil {
		b.Fatal(err)
	}
	return a
}

func (b *bed) round(a *Attempt) move.Round {
	b.Helper()
	round, err := a.CatchUp(b.Context())
	if err != nil {
		b.Fatal(err)
	}
	return round
}

// run reports false for a command that this server does not have.
func (b *bed) run(commands string) bool {
	b.Helper()
	for command := range strings.SplitSeq(commands, ";") {
		reply := b.from.Do(strings.Fields(command)...)
		if reply.IsError() && strings.Contains(reply.String(), "unknown command") {
			return false
		} else if reply.IsError() {
			b.Fatalf("%s: %s", command, reply)
		}
	}
	return true
}

func (b *bed) repeat(times int, call string) {
	b.Helper()
	b.from.Want("(nil)", "EVAL", fmt.Sprintf("for i = 1, %d do redis.call(%s) end", times, call), "0")
}

var moments = regexp.MustCompile(`(radix-tree-\w+|seen-time|active-time) -?\d+|\b1\d{12}\b`)

// content is all that a client can learn of a key, but when a stream was last read.
func content(c *testbed.RedisConn, key string) string {
	var parts []string
	switch kind(c.Do("TYPE", key).Text) {
	case kindString:
		parts = []string{c.Do("GET", key).Text}
	case kindList:
		parts = []string{c.Do("LRANGE", key, "0", "-1").String()}
	case kindSortedSet:
		parts = []string{c.Do("ZRANGE", key, "0", "-1", "WITHSCORES").String()}
	case kindSet:
		parts = strings.Fields(strings.Trim(c.Do("SMEMBERS", key).String(), "[]"))
	case kindHash:
		for pair := range slices.Chunk(c.Do("HGETALL", key).Items, 2) {
			parts = append(parts, fmt.Sprint(pair))
		}
		if expiry := c.Do("HPEXPIRETIME", key, "FIELDS", "2", "1", "2"); !expiry.IsError() {
			parts = append(parts, expiry.String())
		}
	case kindStream:
		parts = []string{moments.ReplaceAllString(c.Do("XINFO", "STREAM", key, "FULL", "COUNT", "0").String(), "")}
	}
	slices.Sort(parts)
	return fmt.Sprint(c.Do("PEXPIRETIME", key), parts)
}

func (b *bed) wantEqual(after string, keys ...string) {
	b.Helper()
	for _, key := range keys {
		if want, got := content(b.from, key), content(b.to, key); got != want {
			at := 0
			for at < min(len(got), len(want)) && got[at] == want[at] {
				at++
			}
			at = max(0, at-100)
			b.Fatalf("after %s, %q is\n%.400s\nand its copy\n%.400s", after, key, want[at:], got[at:])
		}
	}
}

var changes = []string{
	"APPEND string x", "SETBIT string 100000 0", "EXPIRE string 5000", "GETEX string EX 7000", "GETEX string PERSIST",
	"PEXPIREAT list 9223372036854775807", "LSET list 5 x", "LMOVE list list LEFT RIGHT", "PERSIST list",
	"SPOP set 3", "ZADD zset inf top 0.1 tenth -1e-300 tiny", "ZPOPMIN zset", "HSET hash 1 x",
	"HEXPIRE hash 5000 FIELDS 2 1 2", "HPERSIST hash FIELDS 1 1", "HGETEX hash EX 9000 FIELDS 1 2", "HPEXPIREAT hash 1 FIELDS 1 3",
	"XGROUP CREATE stream g 0", "XREADGROUP GROUP g c COUNT 20 STREAMS stream >", "XREADGROUP GROUP g c NOACK COUNT 2 STREAMS stream >",
	"XREADGROUP GROUP g c COUNT 3 STREAMS stream 0", "XACK stream g 15-1", "XCLAIM stream g d 0 16-1", "XAUTOCLAIM stream g e 0 17 COUNT 1",
	"XNACK stream g FAIL IDS 1 18-1", "XCFGSET stream IDMP-DURATION 50", "XACKDEL stream g IDS 1 19-1",
	"XGROUP CREATECONSUMER stream g idle", "XGROUP DELCONSUMER stream g d", "XGROUP CREATE stream h $", "XGROUP SETID stream h 7-1",
	"XTRIM stream MINID 4", "XDEL stream 10-1 250-1", "XSETID stream 900-0", "XADD stream 901-0 a b", "EXPIRE stream 5000",
	"XGROUP DESTROY stream h", "COPY stream twin", "XGROUP CREATE empty g $ MKSTREAM",
	"RENAME zset twin", "SORT list ALPHA STORE set", "DEL hash", "SET string short",
}

func TestEveryChangeReachesTheCopy(t *testing.T) {
	t.Parallel()
	for name, m := range map[string]Mover{"whole": New(), "in pieces": inPieces} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t)
			b.mover = m
			const binary = "a \x00\r\n\xff"
			keys := []string{"string", "list", "set", "zset", "hash", "stream", "twin", "empty", binary, ""}
			b.from.Want("OK", "MSET", binary, binary, "", "", "stays", "v", protocol.ReservedPrefix+"copy", "v")
			for _, call := range []string{
				"'APPEND', 'string', i .. ' of many'", "'RPUSH', 'list', i .. ' of many'", "'SADD', 'set', i .. '_of_many'", "'ZADD', 'zset', i / 7, i",
				"'HSET', 'hash', i, i .. ' of many'", "'XADD', 'stream', i .. '-1', 'field', i .. ' of many'",
			} {
				b.repeat(300, call)
			}
			a := b.fill()
			b.wantEqual("the first pass", keys...)
			b.to.Want("9", "DBSIZE") // with the fence
			if large := len(a.sources[0].large.keys); m == inPieces && large != 6 {
				t.Fatalf("%d keys went in pieces", large)
			}
			for _, change := range changes {
				if !b.run(change) {
					continue
				}
				round := b.round(a)
				if !round.Whole {
					round = b.round(a)
				}
				if !round.Whole {
					t.Fatalf("after %s, no round is whole", change)
				}
				b.wantEqual(change, slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return !strings.Contains(change, key) })...)
			}
		})
	}
}

func TestALargeStreamIsNotCopiedAgainUnlessItIsReplaced(t *testing.T) {
	b := newBed(t)
	b.mover = inPieces
	b.repeat(300, "'XADD', 's', i .. '-1', 'field', i .. ' of many'")
	a := b.fill()
	for i := range 4 {
		b.run(fmt.Sprintf("XADD s MAXLEN 290 %d-1 a b;XGROUP CREATE s g%d 0;XREADGROUP GROUP g0 c COUNT 5 STREAMS s >", 400+i, i))
		if round := b.round(a); !round.Whole || len(round.ToFreeze) > 0 {
			t.Fatalf("got %+v", round)
		}
		b.wantEqual("more traffic", "s")
	}
	b.run("DEL s")
	b.repeat(500, "'XADD', 's', i .. '-1', 'field', i .. ' of others'")
	b.round(a)
	b.round(a)
	b.wantEqual("its replacement", "s")
}

func TestALargeKeyThatKeepsChangingIsNamed(t *testing.T) {
	b := newBed(t)
	b.mover = inPieces
	b.repeat(300, "'HSET', 'h', i, i .. ' of many'")
	var writing atomic.Bool
	writing.Store(true)
	writer := testbed.DialRedis(t, b.pool.Servers[0].Address)
	b.through(func(piece []byte) []byte {
		if writing.Load() && bytes.Contains(piece, []byte("HSET")) {
			_, _ = writer.Try("HINCRBY", "h", "n", "1")
		}
		return piece
	})
	a := b.fill()
	b.round(a)
	if round := b.round(a); round.Whole || len(round.ToFreeze) != 1 {
		t.Fatalf("got %+v", round)
	}
	writing.Store(false)
	if round := b.round(a); !round.Whole || len(round.ToFreeze) != 1 {
		t.Fatalf("once its writes wait: %+v", round)
	}
	b.wantEqual("the writes", "h")
}

func TestExpiryFollowsTheDestinationsClock(t *testing.T) {
	b := newBed(t)
	b.mover = inPieces
	a := b.fill()
	const ahead = time.Hour
	d := a.destinations[0]
	b.run("SET small v EX 100;SETRANGE large 5000 v;EXPIRE large 100;HSET h 1 v 2 v")
	fieldsExpire := b.run("HEXPIRE h 100 FIELDS 1 1")
	// Each write looks at the clock again, so the difference is the source's.
	src := a.sources[0]
	src.aheadLeast, src.aheadMost = d.aheadLeast-ahead, d.aheadMost-ahead
	if err := a.copyKeys(t.Context(), src, [][]byte{[]byte("small"), []byte("large"), []byte("h")}); err != nil || a.copyLarge(t.Context()) != nil {
		t.Fatal(err)
	}
	left := []string{b.to.Do("TTL", "small").Text, b.to.Do("TTL", "large").Text}
	if fieldsExpire {
		left = append(left, b.to.Do("HTTL", "h", "FIELDS", "1", "1").Items[0].Text)
	}
	for _, text := range left {
		if ttl, _ := strconv.Atoi(text); ttl > 3700 || ttl < 3650 {
			t.Errorf("100 s on a clock that is an hour behind became %v", left)
		}
	}
}

func TestClocksAreComparedThroughTheProxys(t *testing.T) {
	t.Parallel()
	ahead := func(by time.Duration) *process {
		p, asked := &process{}, time.Now()
		if err := p.observe(resp.Info{"server_time_usec": fmt.Sprint(asked.Add(by).UnixMicro())}, asked); err != nil {
			t.Fatal(err)
		}
		return p
	}
	if got := skew(ahead(time.Hour), ahead(time.Hour)); got != 0 {
		t.Errorf("equal clocks differ by %d ms", got)
	}
	if got := skew(ahead(time.Minute), ahead(0)); got > -60_000 || got < -65_000 {
		t.Errorf("a minute is %d ms", got)
	}
}

func TestWhatEndsAnAttempt(t *testing.T) {
	b := newBed(t)
	b.to.Want("OK", "SET", "stays", "v")
	for name, fault := range map[string]func(){
		"a lost subscriber": func() { b.from.Do("CLIENT", "KILL", "TYPE", "pubsub") },
		"a flushed source":  func() { b.run("FLUSHDB") },
		"swapped databases": func() { b.run("SWAPDB 0 1") },
		"a lost fence":      func() { b.to.Do("DEL", fenceKey) },
	} {
		b.run("SET gone v")
		a := b.fill()
		fault()
		if _, err := a.CatchUp(t.Context()); err == nil || errors.Is(err, move.ErrImpossible) {
			t.Fatalf("%s gave %v", name, err)
		}
		a.Close()
		b.run("DEL gone")
		b.fill().Close()
		b.to.Want("[(nil) v]", "MGET", "gone", "stays")
	}
}

// The request with marker is held back until its sender has been succeeded.
func TestNothingOfAnEarlierSweepLandsLate(t *testing.T) {
	t.Parallel()
	copying := func(b *bed) error { _, err := b.try(); return err }
	deleting := func(b *bed) error {
		s := newServer(b.place(1))
		defer s.Close()
		return s.Delete(b.Context(), [][]byte{[]byte("k")})
	}
	refill := func(b *bed) { b.run("SET k new"); b.fill() }
	retract := func(b *bed) {
		if err := Tidy(b.Context(), b.place(1)); err != nil {
			b.Fatal(err)
		}
	}
	for name, test := range map[string]struct {
		marker    string
		late      func(*bed) error
		successor func(*bed)
		want      string
	}{
		"a copy after the next":       {"RESTORE", copying, refill, "new"},
		"a clearing after a copy":     {"SCAN", copying, refill, "new"},
		"a copy after the retraction": {"RESTORE", copying, retract, "(nil)"},
		"a deletion after a copy":     {"another sweep", deleting, refill, "new"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t)
			b.run("SET k old")
			var once atomic.Bool
			reached, resume, ended := make(chan struct{}), make(chan struct{}), make(chan error)
			b.through(func(piece []byte) []byte {
				if bytes.Contains(piece, []byte(test.marker)) && !once.Swap(true) {
					close(reached)
					<-resume
				}
				return piece
			})
			go func() { ended <- test.late(b) }()
			<-reached
			test.successor(b)
			if close(resume); <-ended == nil {
				t.Error("the earlier sweep saw nothing wrong")
			}
			b.to.Want(test.want, "GET", "k")
		})
	}
}

func TestASweeperThatWasPassedByWritesNoKey(t *testing.T) {
	b := newBed(t)
	b.detached = errors.New("detached")
	b.to.Want("OK", "SET", "k", "owned by now")
	if _, err := b.try(); !errors.Is(err, b.detached) {
		t.Fatal(err)
	}
	b.to.Want("owned by now", "GET", "k")
}

func (b *bed) wantImpossible(err error, cause string) {
	b.Helper()
	if !errors.Is(err, move.ErrImpossible) || !strings.Contains(err.Error(), cause) {
		b.Fatalf("got %v, want a refusal with %q", err, cause)
	}
}

func TestRoomIsFoundOutWithoutEvicting(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"allkeys-lru", "noeviction"} {
		t.Run(policy, func(t *testing.T) {
			b := newBed(t, "--maxmemory", "4mb", "--maxmemory-policy", policy)
			b.to.Want("OK", "SET", "stays", "v")
			b.repeat(100, "'SET', 'early' .. i, string.rep('v', 1000)")
			a := b.fill()
			b.repeat(5000, "'SET', 'late' .. i, string.rep('v', 1000)")
			_, err := a.CatchUp(t.Context())
			b.wantImpossible(err, "no room")
			a.Close()

			_, err = b.try()
			b.wantImpossible(err, "when_full")
			b.to.Want("2", "DBSIZE") // with the fence
			if evicted := b.to.Info("evicted_keys"); evicted != "0" {
				t.Fatalf("%s keys were evicted", evicted)
			}

			b.pool.Reshard.WhenFull = routing.WhenFullEvict
			if _, err = b.try(); policy == "noeviction" {
				b.wantImpossible(err, "no room")
			} else if err != nil || b.to.Info("evicted_keys") == "0" {
				t.Fatalf("when it may evict: %v", err)
			}
		})
	}
}

func TestEvictionByOthersEndsTheMove(t *testing.T) {
	b := newBed(t, "--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru")
	b.run("SET k v")
	a := b.fill()
	b.to.Want("OK", "CONFIG", "SET", "maxmemory", "1")
	b.to.Want("OK", "CONFIG", "SET", "maxmemory", "64mb")
	_, err := a.CatchUp(t.Context())
	b.wantImpossible(err, "has evicted")
}

func TestWhatNoAttemptCanGetPast(t *testing.T) {
	b := newBed(t)
	b.run("SET k v")
	b.to.Want("OK", "ACL", "SETUSER", "default", "-restore")
	_, err := b.try()
	b.wantImpossible(err, `server "new": NOPERM`)

	b.pool.Servers[1].Address = b.pool.Servers[0].Address
	_, err = b.try()
	b.wantImpossible(err, "are one server")
	b.from.Want("v", "GET", "k")
}

func TestAFullSourceIsCopiedAndPurged(t *testing.T) {
	b := newBed(t)
	b.run("SET k v;XADD s 1-1 a b;CONFIG SET maxmemory 1")
	b.fill()
	b.wantEqual("the first pass", "k", "s")
	s := newServer(b.place(0))
	defer s.Close()
	if err := s.Scan(t.Context(), func(keys [][]byte) error { return s.Delete(t.Context(), keys) }); err != nil {
		t.Fatal(err)
	}
	b.from.Want("0", "DBSIZE")
}
