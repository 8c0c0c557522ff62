package routing

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

func TestLayoutSharesAreWhereKeysGo(t *testing.T) {
	t.Parallel()
	const keys = 20_000
	for _, algorithm := range []string{"ring", "slots", "rendezvous", "jump", "ketama, hash: md5", "modula, hash: md5"} {
		table, err := Parse([]byte(`pools: {p: {protocol: redis, placement: ` + algorithm +
			`, servers: [{address: "z:1", weight: 5}, {address: "a:1"}, {address: "m:1", weight: 2}]}}`))
		if err != nil {
			t.Fatal(err)
		}
		pool := table.Pools[0]
		placed := make([]float64, len(pool.Servers))
		for i := range keys {
			placed[pool.Place(fmt.Append(nil, "key:", i))] += 1.0 / keys
		}
		layout := pool.Layout()
		if !slices.EqualFunc(layout.Shares, placed, func(a, b float64) bool { return math.Abs(a-b) < 0.01 }) {
			t.Errorf("%s: shares %v, but keys went %v", algorithm, layout.Shares, placed)
		}
		if drawn := slices.Contains([]placement.Algorithm{placement.Ring, placement.Slots, placement.Ketama}, pool.Algorithm); drawn != (len(layout.Owners) == placement.LayoutMarks) {
			t.Errorf("%s: %d owners", algorithm, len(layout.Owners))
		}
	}
}

func TestLayoutFollowsTheSlotTable(t *testing.T) {
	t.Parallel()
	table, err := Parse([]byte(`pools: {p: {protocol: redis, placement: slots,
  servers: [{address: "a:1", slots: "4096-16383"}, {address: "b:1", slots: "0-4095"}, {address: "c:1", slots: ""}]}}`))
	if err != nil {
		t.Fatal(err)
	}
	layout := table.Pools[0].Layout()
	want := slices.Concat(slices.Repeat([]int{1}, placement.LayoutMarks/4), slices.Repeat([]int{0}, 3*placement.LayoutMarks/4))
	if !slices.Equal(layout.Owners, want) || !slices.Equal(layout.Shares, []float64{0.75, 0.25, 0}) {
		t.Errorf("got %+v", layout)
	}
}
