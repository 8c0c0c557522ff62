package routing

import (
	"fmt"
	"math"
	"testing"
)

func TestFlowsAgreeWithWhereKeysGo(t *testing.T) {
	t.Parallel()
	const keys, tolerance = 10_000, 0.02
	const pool = "pools: {p: {protocol: redis, placement: %s, servers: [{address: 'a:1', weight: 2}, {address: 'b:1'}%s]}}"
	for _, step := range [][2]Placement{{Ring, Ring}, {Slots, Slots}, {Ring, Slots}, {Jump, Jump}} {
		from := mustParse(t, fmt.Sprintf(pool, step[0], ""))
		to := mustParse(t, fmt.Sprintf(pool, step[1], ", {address: 'c:1'}"))
		var moved, first, added float64
		eachKey(keys, func(key []byte) {
			before, after := holder(from.Pools[0], key), holder(to.Pools[0], key)
			for share, counts := range map[*float64]bool{&moved: before != after, &first: before == "a:1", &added: after == "c:1"} {
				if counts {
					*share += 1.0 / keys
				}
			}
		})
		flows := Flows(from, to)
		if len(flows) != 1 {
			t.Fatalf("%v: got %d flows", step, len(flows))
		}
		if f := flows[0]; !f.Carried || max(math.Abs(f.Share-moved), math.Abs(f.Before[0]-first), math.Abs(f.After[2]-added)) > tolerance {
			t.Errorf("%v: got %+v, but %.3f moved, a had %.3f and c has %.3f", step, f, moved, first, added)
		}
	}
}
