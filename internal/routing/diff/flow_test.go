package diff

import (
	"fmt"
	"math"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

func TestFlowsAgreeWithWhereKeysGo(t *testing.T) {
	t.Parallel()
	const keys, tolerance = 10_000, 0.02
	const pool = "pools: {p: {protocol: redis, placement: %s, servers: [{address: 'a:1', weight: 2}, {address: 'b:1'}%s]}}"
	for _, step := range [][2]placement.Algorithm{{placement.Ring, placement.Ring}, {placement.Slots, placement.Slots}, {placement.Ring, placement.Slots}, {placement.Jump, placement.Jump}} {
		from := mustParse(t, fmt.Sprintf(pool, step[0], ""))
		to := mustParse(t, fmt.Sprintf(pool, step[1], ", {address: 'c:1'}"))
		var moved, first, added float64
		holder := func(pool *routing.Pool, key int) string {
			return pool.Servers[pool.Place(fmt.Append(nil, "key:", key))].Name
		}
		for key := range keys {
			before, after := holder(from.Pools[0], key), holder(to.Pools[0], key)
			for share, counts := range map[*float64]bool{&moved: before != after, &first: before == "a:1", &added: after == "c:1"} {
				if counts {
					*share += 1.0 / keys
				}
			}
		}
		flows := Flows(from, to)
		if len(flows) != 1 {
			t.Fatalf("%v: got %d flows", step, len(flows))
		}
		if f := flows[0]; !f.Carried || max(math.Abs(f.Share-moved), math.Abs(f.Before[0]-first), math.Abs(f.After[2]-added)) > tolerance {
			t.Errorf("%v: got %+v, but %.3f moved, a had %.3f and c has %.3f", step, f, moved, first, added)
		}
	}
}

func TestRebalanceStartsFromTheDealtSlots(t *testing.T) {
	t.Parallel()
	const document = "pools: {p: {protocol: redis, placement: slots, servers: [{address: 'a:1'}, {address: 'b:1'}]}}"
	balanced, moved, err := routing.Rebalance([]byte(document), "p")
	if err != nil {
		t.Fatal(err)
	}
	flows := Flows(mustParse(t, document), mustParse(t, string(balanced)))
	if len(flows) != 1 || flows[0].Share*placement.SlotCount != float64(moved) || flows[0].After[0] != 0.5 || moved > 200 {
		t.Errorf("%d slots moved, as %+v", moved, flows)
	}
}
