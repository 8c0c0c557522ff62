package memcachemove

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/test/movetest"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

type bed struct {
	*testing.T
	*movetest.Rig
	from, to *testbed.MemcachedConn
	failures *atomic.Int64
}

func newBed(t *testing.T, toArgs ...string) bed {
	t.Parallel()
	return bedOver(t, testbed.Memcached(t).Addr, testbed.Memcached(t, toArgs...).Addr)
}

func bedOver(t *testing.T, from, to string) bed {
	failures := &atomic.Int64{}
	rig := movetest.New(t, New(func(error) { failures.Add(1) }), protocol.Memcached, from, to)
	return bed{t, rig, testbed.DialMemcached(t, from), testbed.DialMemcached(t, to), failures}
}

func (b bed) want(phase plan.Phase, request, prefix string) {
	b.Helper()
	if got := b.Do(phase, request+"\r\n"); !strings.HasPrefix(got, prefix) {
		b.Fatalf("%.80q gave %q, want %q", request, got, prefix)
	}
}

func (b bed) sweep(want int) {
	b.Helper()
	if moved, err := b.Sweep(); moved != want || err != nil {
		b.Fatalf("the sweep moved %d keys, want %d; error: %v", moved, want, err)
	}
}

func (b bed) item(c *testbed.MemcachedConn, key string) memcache.MetaItem {
	b.Helper()
	c.Send("mg " + key + " v f t\r\n")
	reply := []byte(c.Line() + "\r\n")
	var size int
	if _, err := fmt.Sscanf(string(reply), "VA %d", &size); err == nil {
		block := make([]byte, size+len("\r\n"))
		_, _ = io.ReadFull(c, block) // a short one fails the parse
		reply = append(reply, block...)
	}
	item, ok := memcache.ParseMetaItem(reply)
	if !ok {
		b.Fatalf("mg gave %q", reply)
	}
	return item
}

func TestItemsArriveWhole(t *testing.T) {
	const year = 365 * 24 * 60 * 60
	items := []struct {
		key, value string
		flags      uint64
		ttl        int64
	}{
		{"forever", "v", 0, -1},
		{"empty", "", 1<<32 - 1, 1000},
		{"month", "END\r\n", 1, memcache.MaxRelativeExptime},
		{"year", "v", 2, year},
		{"a%20+/é\x01\t\r\xff", "\x00", 3, -1},
		{strings.Repeat("%", 250), strings.Repeat("v", 1_000_000), 4, -1},
	}
	for _, by := range []string{"write", "sweep"} {
		t.Run(by, func(t *testing.T) {
			b := newBed(t)
			for _, it := range items {
				exptime := max(it.ttl, 0)
				if exptime == year {
					exptime += time.Now().Unix()
				}
				b.want(map[string]plan.Phase{"write": plan.PhaseCopying}[by],
					fmt.Sprintf("set %s %d %d %d\r\n%s", it.key, it.flags, exptime, len(it.value), it.value), "STORED")
			}
			if by == "sweep" {
				b.from.Set(protocol.ReservedPrefix+"copy", "v")
				b.from.Do("mg leased N100")
				binary := base64.StdEncoding.EncodeToString([]byte("a b\r\nflush_all"))
				b.from.Do("ms "+binary+" 1 b", "v")
				b.sweep(len(items) + 1)
				b.sweep(0)
				if got := b.item(b.to, binary+" b"); string(got.Value) != "v" {
					t.Errorf("a binary key arrived as %q", got.Value)
				}
			}
			for _, it := range items {
				got := b.item(b.to, it.key)
				if !got.Found || string(got.Value) != it.value || got.Flags != it.flags ||
					got.TTL > it.ttl+4 || got.TTL < it.ttl-60 || (got.TTL == -1) != (it.ttl == -1) {
					t.Errorf("%.20q arrived as %.20q, found %t, flags %d, TTL %d", it.key, got.Value, got.Found, got.Flags, got.TTL)
				}
			}
			if b.item(b.to, "leased").Found {
				t.Error("a lease was copied")
			}
		})
	}
}

// Another client's dump, far larger than a socket holds, keeps the crawler busy.
func TestScanWaitsForTheCrawlerAndThenFreesIt(t *testing.T) {
	const count = 30_000
	b := newBed(t)
	var sets strings.Builder
	for i := range count {
		fmt.Fprintf(&sets, "set %s%d 0 0 1 noreply\r\nv\r\n", strings.Repeat("%", 200), i)
	}
	b.from.Do(sets.String() + "version")
	source := New(nil).Open(b.Path.From)
	defer source.Close()
	hog := testbed.DialMemcached(t, b.Path.From.Pool.Servers[0].Address)
	testbed.Eventually(t, "a dump to start", func() bool {
		hog.Send("lru_crawler metadump hash\r\n")
		line := hog.Line()
		return line == "OK" || strings.HasPrefix(line, "key=")
	})
	time.AfterFunc(3*(50*time.Millisecond), func() { _ = hog.Close() })

	seen := map[string]bool{}
	err := source.Scan(t.Context(), func(keys [][]byte) error {
		if len(seen) == 0 {
			testbed.Eventually(t, "the crawler to be free during a visit", func() bool { return b.from.Do("lru_crawler crawl 1") == "OK" })
		}
		for _, key := range keys {
			seen[string(key)] = true
		}
		return source.Delete(t.Context(), keys)
	})
	if err != nil || len(seen) != count {
		t.Fatalf("the scan saw %d keys of %d; error: %v", len(seen), count, err)
	}
	b.sweep(0)
}

// The sweeper may die and be replaced, and both servers still end up alike.
func TestCopyIsNeitherStaleNorColdInAnyOrder(t *testing.T) {
	b := newBed(t)
	for seed := range uint64(200) {
		random, key := rand.New(rand.NewPCG(seed, 0)), fmt.Sprint("k", seed)
		b.from.Set(key, "first")
		var live []*movetest.Request
		for i := range random.IntN(4) {
			format := []string{"set %s 0 0 1\r\n%d\r\n", "add %s 0 0 1\r\n%d\r\n", "append %s 0 0 1\r\n%d\r\n", "delete %[1]s\r\n"}[random.IntN(4)]
			live = append(live, b.Start(plan.PhaseCopying, fmt.Sprintf(format, key, i)))
		}
		advance := func(steps int) {
			// Steps come in bursts, since a race needs one writer to overtake another.
			for i := 0; steps > 0 && len(live) > 0; steps-- {
				if i >= len(live) || random.IntN(3) == 0 {
					i = random.IntN(len(live))
				}
				if !live[i].Step(1).Busy() {
					live = slices.Delete(live, i, i+1)
				}
			}
		}
		if b.MoveOnCue(key, func() bool { advance(random.IntN(2) * random.IntN(6)); return random.IntN(8) > 0 }) != nil {
			if err := b.MoveOnCue(key, func() bool { advance(random.IntN(3)); return true }); err != nil {
				t.Fatalf("seed %d: %v", seed, err)
			}
		}
		advance(1000)
		get := "get " + key + "\r\n"
		if want, got := b.Do("", get), b.Do(plan.PhasePurging, get); got != want {
			t.Fatalf("seed %d: the old owner has %q, and the new one %q", seed, want, got)
		}
	}
}

// Three writers take their steps in any order, and any may stop for good. A write
// that is answered is on the new owner then, and ever after.
func TestAnsweredWriteIsNeverUndone(t *testing.T) {
	b := newBed(t)
	for seed := range uint64(300) {
		random, key := rand.New(rand.NewPCG(seed, 1)), fmt.Sprint("k", seed)
		b.want(plan.PhaseCopying, "set "+key+" 0 0 1\r\n0", "STORED")
		var live []*movetest.Request
		for range 3 {
			live = append(live, b.Start(plan.PhaseCopying, "incr "+key+" 1\r\n"))
		}
		for answered := "0"; len(live) > 0; {
			i := random.IntN(len(live))
			q := live[i].Step(1)
			answered = max(answered, strings.TrimSpace(q.Reply))
			if !q.Busy() || random.IntN(30) == 0 {
				live = slices.Delete(live, i, i+1)
			}
			if copied, _ := b.to.Get(key); copied < answered {
				t.Fatalf("seed %d: %q was answered, and the copy is %q", seed, answered, copied)
			}
		}
	}
}

// The steps of a write to a key with no copy.
const (
	atOwner = iota
	atClock
	atClaim
	atRead
	atSwap
)

func TestPlaceholdersEndOnTimeHoweverLateTheyCome(t *testing.T) {
	b := newBed(t)
	start := func(key string, step int) *movetest.Request {
		return b.Start(plan.PhaseCopying, "set "+key+" 0 0 1\r\nv\r\n").Step(step)
	}
	late := []func(){start("absent", atClaim).TimeOut(), start("written", atClaim).TimeOut(), start("deleted", atSwap).TimeOut()}
	if failures := b.failures.Load(); failures != 3 {
		t.Errorf("three failed fills gave %d failures", failures)
	}
	start("swept", atRead)
	start("orphan", atRead)
	b.from.Do("delete orphan")
	b.from.Do("delete absent")
	b.from.Do("delete written")
	b.from.Do("delete deleted")
	b.sweep(1)

	testbed.Eventually(t, "a dead proxy's placeholder to expire", func() bool { return !b.item(b.to, "orphan").Found })
	b.to.Set("written", "new")
	for _, land := range late {
		land()
	}
	b.want(plan.PhasePurging, "get absent deleted orphan", "END")
	b.want(plan.PhasePurging, "get written swept", "VALUE written 0 3\r\nnew\r\nVALUE swept 0 1\r\nv\r\nEND")
	b.want(plan.PhasePurging, "add absent 0 0 1\r\nv", "STORED")
}

func TestEveryAttemptedWriteFillsTheCopyOrFails(t *testing.T) {
	b := newBed(t)
	for phase, steps := range map[plan.Phase]int{plan.PhaseAnnounced: atSwap - 1, plan.PhaseCopying: atSwap} {
		for _, request := range []string{"delete k", "touch k 1", "gat 1 k", "incr k 1", "replace k 0 0 1\r\nv", "mg k T1"} {
			b.from.Do("delete k")
			b.to.Set("k", "stale")
			if b.Do(phase, request+"\r\n"); b.item(b.to, "k").Found {
				t.Errorf("%s: %q left the copy", phase, request)
			}
		}
		b.to.Set("k", "stale")
		unknown := b.Start(phase, "delete k\r\n")
		unknown.TimeOut()
		if got := unknown.Finish(); got != "failed: timed out" || b.item(b.to, "k").Found {
			t.Errorf("%s: a write that timed out gave %q or left the copy", phase, got)
		}
		for step := 1; step <= steps; step++ {
			b.to.Set("k", "acknowledged")
			failed := b.Start(phase, "set k 0 0 1\r\nv\r\n").Step(step)
			failed.TimeOut()
			got := failed.Finish()
			if copied, _ := b.to.Get("k"); !strings.HasPrefix(got, `failed: the key is moving to server "new"`) || copied != "acknowledged" {
				t.Errorf("%s: a write whose step %d failed gave %q, and left the copy %q", phase, step, got, copied)
			}
		}
	}
}

func TestItemBeingRefreshedEarlyMoves(t *testing.T) {
	b := newBed(t)
	b.from.Do("ms k 1 T100", "v")
	b.from.Do("mg k R200")
	b.sweep(1)
}

// On fresh servers, the second value at the old owner and the first fill at the new
// one both get the token 2.
func TestOldTokenNeverMatchesAtTheNewOwner(t *testing.T) {
	b := newBed(t)
	token := func(phase plan.Phase) string { return strings.Fields(b.Do(phase, "gets k\r\n"))[4] }
	b.from.Set("k", "1")
	b.from.Set("k", "2")
	bare, marked := token(""), token(plan.PhaseAnnounced)
	b.want(plan.PhaseCopying, "mg k c v", "VA 1 c"+marked+"\r\n2\r\n")
	b.want(plan.PhaseCopying, "cas k 0 0 1 "+marked+"\r\n3", "STORED")
	if got := token(plan.PhasePurging); got != bare {
		t.Fatalf("the tokens %s and %s were meant to collide", bare, got)
	}
	b.want(plan.PhasePurging, "cas k 0 0 1 "+marked+"\r\n4", "EXISTS")
	b.want(plan.PhaseCopying, "cas k 0 0 1 "+token("")+"\r\n5", "STORED")
}

func TestMarkLeavesValuesAlone(t *testing.T) {
	const item = "VALUE c1 0 15 %d\r\nVALUE k 0 1 7\r\n\r\n"
	got := memcache.AppendMappedTokens(nil, fmt.Appendf(nil, item+item+"END\r\n", 7, 7), mark(1<<62).apply)
	if want := fmt.Sprintf(item+item+"END\r\n", int64(1<<62|7), int64(1<<62|7)); string(got) != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestItemTooLargeForTheNewOwner(t *testing.T) {
	b := newBed(t, "-I", "512k", "-o", "slab_chunk_max=16384")
	b.want(plan.PhaseCopying, "set k 0 0 600000\r\n"+strings.Repeat("v", 600000), "failed: ")
	if _, err := b.Sweep(); !errors.Is(err, move.ErrImpossible) || !strings.Contains(err.Error(), "-I") {
		t.Errorf("the sweep gave %v", err)
	}
	b.want(plan.PhasePurging, "get k", "END")
}

func TestProbe(t *testing.T) {
	t.Parallel()
	from := testbed.Memcached(t).Addr
	for cause, to := range map[string]string{
		"":                  testbed.Memcached(t).Addr,
		"the same server":   from,
		"-C":                testbed.Memcached(t, "-C").Addr,
		"-X":                testbed.Memcached(t, "-X").Addr,
		"-o no_lru_crawler": testbed.Memcached(t, "-o", "no_lru_crawler").Addr,
	} {
		err := Probe(t.Context(), bedOver(t, from, to).Path)
		if (cause == "") != (err == nil) || err != nil && (!errors.Is(err, move.ErrImpossible) || !strings.Contains(err.Error(), cause)) {
			t.Errorf("the probe gave %v, want %q", err, cause)
		}
	}
}
