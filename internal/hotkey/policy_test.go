package hotkey

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// settle steps until nothing changes, as a leader does.
func settle(p *policy, keys []plan.HotKey) []plan.HotKey {
	for range 20 {
		next := p.next(keys)
		if slices.EqualFunc(next, keys, plan.HotKey.SameTreatment) {
			return keys
		}
		keys = next
	}
	panic("the plan keeps changing under a constant demand")
}

func find(keys []plan.HotKey, name string) plan.HotKey {
	if i := slices.IndexFunc(keys, func(k plan.HotKey) bool { return string(k.Key) == name }); i >= 0 {
		return keys[i]
	}
	return plan.HotKey{}
}

func policyFor(table *routing.Table) *policy {
	return &policy{Table: table, DefaultMode: routing.HotKeysCopy, Nonce: "0123456789", Demand: Demand{
		Pools: map[string]plan.Load{"main": {Reads: 320_000}}, Keys: map[Name]plan.Load{},
	}}
}

func TestCopiesFollowTheLoadWithoutFlapping(t *testing.T) {
	p := policyFor(tableOf(t, 16, "")) // a key is hot from min_rate, 1,000 a second
	var keys []plan.HotKey
	for _, step := range []struct {
		reads, writes float64
		copies        int
	}{
		{950, 0, 0}, {1000, 0, 2}, {550, 0, 2}, {450, 0, 0}, {550, 0, 0},
		{15_000, 0, 8}, {9000, 0, 8}, {5000, 0, 3}, {64_000, 30, 15},
		{64_000, 4000, 3}, {64_000, 9000, 0}, {64_000, 6000, 0}, {64_000, 4000, 3}, {0, 0, 0},
	} {
		p.Demand.Keys[Name{"main", "k"}] = plan.Load{Reads: step.reads, Writes: step.writes}
		if keys = settle(p, keys); len(find(keys, "k").Copies) != step.copies {
			t.Fatalf("at %+v got %+v", step, keys)
		}
	}
}

func TestWarmKeysAreCopiedOnlyBesideAHotOneInAWidePool(t *testing.T) {
	for _, c := range []struct {
		servers  int
		settings string
		hottest  float64
		copied   bool
	}{
		{16, "", 2000, true}, {16, "", 900, false}, {4, "", 2000, false}, {16, "min_rate: 1000", 2000, false},
	} {
		p := policyFor(tableOf(t, c.servers, c.settings))
		p.Demand.Pools["main"] = plan.Load{Reads: 10_000}
		p.Demand.Keys[Name{"main", "hottest"}] = plan.Load{Reads: c.hottest}
		p.Demand.Keys[Name{"main", "warm"}] = plan.Load{Reads: 200}
		keys := settle(p, nil)
		if copied := len(find(keys, "warm").Copies) > 0; copied != c.copied {
			t.Errorf("at %+v got %+v", c, keys)
		}
		delete(p.Demand.Keys, Name{"main", "hottest"})
		if keys = settle(p, keys); len(keys) > 0 {
			t.Errorf("at %+v, %+v outlasted the hot key", c, keys)
		}
	}
}

func TestFullPlanFitsAndMakesRoomForAViralKey(t *testing.T) {
	p := policyFor(tableOf(t, 16, ""))
	for i := range 1000 {
		p.Demand.Keys[Name{"main", fmt.Sprintf("%01000d", i)}] = plan.Load{Reads: 2000, Bytes: 1e7}
	}
	keys := settle(p, nil)
	p.Demand.Keys[Name{"main", "viral"}] = plan.Load{Reads: 100_000}
	keys = settle(p, keys)
	if size := len(plan.Encode(&plan.Plan{HotKeys: keys})); size > maxPlanBytes || len(find(keys, "viral").Copies) != 15 {
		t.Errorf("%d bytes, and the viral key has %d copies", size, len(find(keys, "viral").Copies))
	}
}

func TestPinnedKeysSpreadOverTheServers(t *testing.T) {
	held := map[string]int{}
	p := policyFor(tableOf(t, 16, "pinned: [a, b, c, d, e, f, g, h]"))
	for _, key := range settle(p, nil) {
		for _, server := range append(key.ActiveServers(), owner(p.Table.Pools[0], key.Key).Name) {
			held[server]++
		}
	}
	for _, server := range p.Table.Pools[0].Servers {
		if n := held[server.Name]; n < 3 || n > 5 {
			t.Errorf("%s holds %d of 64", server.Name, n)
		}
	}
}

// Proxies are on one of two successive plans, so each pair must be safe together.
func TestEveryStepIsSafeUnderChurnAndEdits(t *testing.T) {
	tables := []*routing.Table{
		tableOf(t, 4, ""), tableOf(t, 6, ""), tableOf(t, 1, ""), tableOf(t, 6, "copy_ttl: 1s"),
		tableOf(t, 6, "mode: detect"), tableOf(t, 4, "mode: off"), tableOf(t, 5, "pinned: ['1']"),
	}
	random := rand.New(rand.NewPCG(1, 2))
	p := policyFor(tables[0])
	var keys []plan.HotKey
	wanted, used, waited := p.Table, map[string]bool{}, 0
	for step := range 5000 {
		p.Nonce = strconv.Itoa(step) + "."
		p.Demand.Keys[Name{"main", strconv.Itoa(random.IntN(6))}] = plan.Load{Reads: float64(random.IntN(3) * random.IntN(50_000))}
		if wanted == p.Table && random.IntN(10) == 0 {
			wanted = tables[random.IntN(len(tables))]
		}
		before := p.Table.Pools[0]
		d := &feature.Draft{Table: p.Table, Next: &plan.Plan{HotKeys: keys}}
		retired := vacate(d, wanted)
		next := d.Next.HotKeys
		if waited++; !retired {
			p.Table, waited = wanted, 0
			next = p.next(keys)
		} else if waited > 1 {
			t.Fatalf("step %d: an edit is starved", step)
		}
		after := p.Table.Pools[0]

		for _, key := range keys {
			for _, held := range key.Copies {
				kept := slices.ContainsFunc(find(next, string(key.Key)).Copies, func(c plan.Copy) bool { return c.Promotion == held.Promotion })
				sameTerms := owner(before, key.Key).Name == owner(after, key.Key).Name && before.HotKeys.CopyTTL == after.HotKeys.CopyTTL
				if held.State == plan.CopyActive && (!kept || !sameTerms) {
					t.Fatalf("step %d: %+v is read by some proxies and not cleared by others", step, held)
				}
			}
		}
		for _, key := range next {
			taken := map[string]bool{owner(after, key.Key).Name: true}
			for _, held := range key.Copies {
				known := slices.ContainsFunc(find(keys, string(key.Key)).Copies, func(c plan.Copy) bool { return c.Promotion == held.Promotion })
				if !known && (held.State != plan.CopyAnnounced || used[held.Promotion]) {
					t.Fatalf("step %d: %+v did not start a life of its own", step, held)
				}
				if taken[held.Server] || address(after, held.Server) == "" || p.mode(after) != routing.HotKeysCopy {
					t.Fatalf("step %d: %+v has no place in %+v", step, held, key)
				}
				taken[held.Server], used[held.Promotion] = true, true
			}
		}
		keys = next
	}
	if len(used) < 1000 {
		t.Errorf("only %d copies were made", len(used))
	}
}

func TestCopiesLeaveAServerThatIsOut(t *testing.T) {
	p := policyFor(tableOf(t, 16, ""))
	p.Demand.Keys[Name{"main", "k"}] = plan.Load{Reads: 9000}
	before := find(settle(p, nil), "k")
	out := before.Copies[0].Server
	p.Outages = []plan.Outage{{Pool: "main", Server: out}}
	after := find(settle(p, []plan.HotKey{before}), "k")
	if servers := after.ActiveServers(); len(servers) != len(before.Copies) || slices.Contains(servers, out) {
		t.Errorf("with %s out, copies went from %v to %v", out, before.ActiveServers(), servers)
	}
}
