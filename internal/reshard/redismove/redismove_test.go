package redismove

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/localserver"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/reshard/movetest"
	"github.com/cacheproxy/cacheproxy/internal/testbed"
)

type bed struct {
	*testing.T
	*movetest.Rig
	from, to *testbed.RedisConn
}

func newBed(t *testing.T) bed {
	t.Parallel()
	return bedOver(t, testbed.Redis(t).Addr, testbed.Redis(t).Addr)
}

func bedOver(t *testing.T, from, to string) bed {
	return bed{t, movetest.New(t, New(), protocol.Redis, from, to), testbed.DialRedis(t, from), testbed.DialRedis(t, to)}
}

func (b bed) start(args ...string) *movetest.Request {
	return b.Start(plan.PhaseMoving, testbed.Command(args...))
}

func (b bed) want(prefix string, args ...string) {
	b.Helper()
	if got := b.start(args...).Finish(); !strings.HasPrefix(got, prefix) {
		b.Fatalf("%q gave %q, want %q", args, got, prefix)
	}
}

func (b bed) sweep(want int) {
	b.Helper()
	if moved, err := b.Sweep(); moved != want || err != nil {
		b.Fatalf("the sweep moved %d keys, want %d; error: %v", moved, want, err)
	}
}

func TestKeysArriveWhole(t *testing.T) {
	const binary = "a \x00\r\n\xff"
	large := strings.Repeat("0123456789", 300_000)
	for _, by := range []string{"access", "sweep"} {
		t.Run(by, func(t *testing.T) {
			b := bedOver(t, testbed.Redis(t, "--rdbcompression", "no").Addr, testbed.Start(t, localserver.Redis(testbed.UnixAddr(t))).Addr)
			b.from.Want("OK", "MSET", binary, binary, "", "", "large", large, protocol.ReservedPrefix+"copy", "v")
			b.from.Want("1", "HSET", "hash", "field", "v")
			b.from.Want("1", "EXPIRE", "hash", "5000000")
			if by == "sweep" {
				b.sweep(4)
			} else {
				b.want(":5", "EXISTS", binary, "", "large", "hash", "hash", "absent", "stays")
			}
			b.from.Want("1", "DBSIZE")
			b.to.Want("4", "DBSIZE")
			b.to.Want(binary, "GET", binary)
			b.to.Want(large, "GET", "large")
			b.to.Want("-1", "TTL", "large")
			b.to.Want("v", "HGET", "hash", "field")
			if ttl, _ := strconv.Atoi(b.to.Do("TTL", "hash").Text); ttl > 5000000 || ttl < 5000000-60 {
				t.Errorf("the TTL became %d", ttl)
			}
		})
	}
}

func TestSweepTakesManyPages(t *testing.T) {
	b := newBed(t)
	b.from.Do("EVAL", "for i = 1, 2000 do redis.call('SET', 'k' .. i, i) end", "0")
	b.sweep(2000)
	b.from.Want("0", "DBSIZE")
	b.to.Want("2000", "DBSIZE")
}

// A transfer has six steps. Whichever of them is late, a delete stands.
func TestLateStepCannotUndoADelete(t *testing.T) {
	b := newBed(t)
	for taken := range 6 {
		b.from.Want("OK", "SET", "k", "v")
		slow := b.start("GET", "k").Step(taken)
		b.want(":1", "DEL", "k")
		if got := slow.Finish(); got != "$-1\r\n" {
			t.Fatalf("a read that stalled after %d steps gave %q", taken, got)
		}

		b.from.Want("OK", "SET", "k", "v")
		failed := b.start("SET", "k", "never sent").Step(taken)
		land := failed.TimeOut()
		if got := failed.Finish(); !strings.HasPrefix(got, "failed: ") {
			t.Fatalf("a write whose step %d timed out gave %q", taken, got)
		}
		b.want("$1\r\nv", "GETDEL", "k")
		land()
		b.sweep(0)
		b.to.Want("0", "EXISTS", "k")
	}
}

func TestWriteThatJoinsAReadClosesTheGate(t *testing.T) {
	b := newBed(t)
	b.from.Want("OK", "SET", "k", "v")
	late := b.start("GET", "k").Step(3)
	b.start("GET", "k").Step(5) // dies before closing
	var deleted string
	read := b.start("GET", "k")
	read.Also(testbed.Command("DEL", "k"), &deleted)
	read.Finish()
	if got := late.Finish(); deleted != ":1\r\n" || got != "$-1\r\n" {
		t.Fatalf("DEL gave %q, and then GET %q", deleted, got)
	}
}

// Each request adds to a counter or takes all of it, so the total is known. Any
// proxy may die before its request runs, and so may the sweeper.
func TestCounterIsExactInAnyOrder(t *testing.T) {
	b := newBed(t)
	for seed := range uint64(150) {
		random, key := rand.New(rand.NewPCG(seed, 0)), fmt.Sprint("k", seed)
		b.from.Want("OK", "SET", key, "100")
		var all []*movetest.Request
		for range 4 {
			all = append(all, b.start([]string{"INCR", "GETDEL"}[random.IntN(2)], key))
		}
		live := slices.Clone(all)
		advance := func(steps int) {
			for ; steps > 0 && len(live) > 0; steps-- {
				i := random.IntN(len(live))
				if !live[i].Step(1).Busy() || random.IntN(12) == 0 {
					live = slices.Delete(live, i, i+1)
				}
			}
		}
		_ = b.MoveOnCue(key, func() bool { advance(random.IntN(9)); return random.IntN(10) > 0 })
		advance(100)
		if err := b.MoveOnCue(key, func() bool { return true }); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}

		total, _ := strconv.Atoi(b.to.Do("GET", key).Text)
		for _, request := range all {
			switch lines := strings.Fields(request.Reply); {
			case len(lines) == 0 || lines[0] == "$-1":
			case lines[0][0] == ':':
				total--
			case lines[0][0] == '$':
				taken, _ := strconv.Atoi(lines[1])
				total += taken
			default:
				t.Fatalf("seed %d: a request gave %q", seed, request.Reply)
			}
		}
		if total != 100 {
			t.Fatalf("seed %d: 100 became %d", seed, total)
		}
		b.from.Want("0", "DBSIZE")
	}
}

func TestRefusedKeyStaysAndOthersMove(t *testing.T) {
	b := newBed(t)
	b.from.Want("OK", "MSET", "barred", "v", "free1", "v", "free2", "v")
	b.to.Want("OK", "ACL", "SETUSER", "default", "-restore", "(+restore ~free*)")
	b.want(`failed: the request was not sent, as its key could not change servers: server "new" said`, "DEL", "barred")
	if moved, err := b.Sweep(); moved != 2 || err == nil {
		t.Fatalf("the sweep moved %d keys, with the error %v", moved, err)
	}
	b.from.Want("[barred]", "KEYS", "*")
}

func TestOneServerUnderTwoNamesLosesNothing(t *testing.T) {
	addr := testbed.Redis(t).Addr
	b := bedOver(t, addr, addr)
	b.from.Want("OK", "SET", "k", "v")
	b.want("failed: ", "GET", "k")
	if _, err := b.Sweep(); err == nil {
		t.Error("the sweep saw nothing wrong")
	}
	b.wantImpossible("the same server")
	b.from.Want("v", "GET", "k")
}

func (b bed) wantImpossible(cause string) {
	b.Helper()
	if err := (mover{}).Probe(b.Context(), b.Path); !errors.Is(err, move.ErrImpossible) || !strings.Contains(err.Error(), cause) {
		b.Errorf("the probe gave %v, want a refusal with %q", err, cause)
	}
}

func TestProbe(t *testing.T) {
	to := testbed.Redis(t)
	b := bedOver(t, testbed.Redis(t).Addr, to.Addr)
	if err := (mover{}).Probe(t.Context(), b.Path); err != nil {
		t.Fatal(err)
	}
	b.to.Want("OK", "ACL", "SETUSER", "default", "-restore")
	b.wantImpossible(`server "new"`)
	b.from.Want("0", "DBSIZE")
	b.to.Want("0", "DBSIZE")

	to.Kill()
	if err := (mover{}).Probe(t.Context(), b.Path); err == nil || errors.Is(err, move.ErrImpossible) {
		t.Errorf("with a server down the probe gave %v", err)
	}
}

// Redis hangs up on an argument over proto-max-bulk-len, where it answers other refusals.
func TestDumpOverTheBulkLimitStaysAndOthersMove(t *testing.T) {
	b := newBed(t)
	b.from.Want("OK", "CONFIG", "SET", "rdbcompression", "no")
	b.to.Want("OK", "CONFIG", "SET", "proto-max-bulk-len", "3mb")
	b.from.Want("OK", "MSET", "huge", strings.Repeat("v", 4<<20), "large", strings.Repeat("v", 2<<20), "small1", "v", "small2", "v")
	moved, err := b.Sweep()
	if moved != 3 || !errors.Is(err, move.ErrKeyRefused) || !strings.Contains(err.Error(), "proto-max-bulk-len") {
		t.Fatalf("the sweep moved %d keys, with the error %v", moved, err)
	}
	b.from.Want("[huge]", "KEYS", "*")
	b.to.Want("2097152", "STRLEN", "large")

	b.to.Want("OK", "CONFIG", "SET", "proto-max-bulk-len", "8mb")
	if moved, err := b.Sweep(); moved != 1 || err != nil {
		t.Fatalf("under a higher limit the sweep moved %d keys, with the error %v", moved, err)
	}
	b.from.Want("0", "DBSIZE")
	b.to.Want("4", "DBSIZE")
}

func TestProbeTriesAFullSourceToo(t *testing.T) {
	b := newBed(t)
	b.from.Want("OK", "CONFIG", "SET", "maxmemory", "1")
	if err := (mover{}).Probe(t.Context(), b.Path); err != nil {
		t.Fatal(err)
	}
	b.to.Want("OK", "ACL", "SETUSER", "default", "-restore")
	b.wantImpossible(`server "new"`)
}

func TestProbeNeedsASourceThatScans(t *testing.T) {
	b := newBed(t)
	b.from.Want("OK", "ACL", "SETUSER", "default", "-scan")
	b.wantImpossible("'scan'")
}

func TestSweepOutlastsAnIdleTimeout(t *testing.T) {
	b := newBed(t)
	b.from.Want("OK", "SET", "first", "v")
	source, err := mover{}.Open(t.Context(), b.Path.From)
	if err != nil {
		t.Fatal(err)
	}
	defer source.Close()
	b.from.Want("OK", "CONFIG", "SET", "timeout", "1")
	testbed.Eventually(t, "the server to close the sweep's connection", func() bool {
		return strings.Contains(b.from.Do("INFO", "clients").Text, "connected_clients:1\r")
	})
	if moved, err := source.Move(t.Context(), b.Path.To, [][]byte{[]byte("first")}); moved != 1 || err != nil {
		t.Fatalf("moved %d keys, with the error %v", moved, err)
	}
}
