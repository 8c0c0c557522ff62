package routing

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// fewestMoves tries every way of rounding the servers' shares.
func fewestMoves(weights, held []int) int {
	total, fewest := 0, placement.SlotCount
	for _, weight := range weights {
		total += weight
	}
	for roundUp := range 1 << len(weights) {
		dealt, kept := 0, 0
		for i, weight := range weights {
			quota := (placement.SlotCount*weight + (roundUp>>i&1)*(total-1)) / total
			dealt, kept = dealt+quota, kept+min(quota, held[i])
		}
		if dealt == placement.SlotCount {
			fewest = min(fewest, placement.SlotCount-kept)
		}
	}
	return fewest
}

func TestRebalanceIsEvenAndMovesTheFewest(t *testing.T) {
	t.Parallel()
	keyOfSlot := make([][]byte, placement.SlotCount)
	for n := range 1 << 16 { // the CRC of two bytes takes every value
		key := []byte{byte(n >> 8), byte(n)}
		keyOfSlot[placement.Slot(key)] = key
	}
	random := rand.New(rand.NewPCG(3, 4))
	for range 25 {
		n, total := 1+random.IntN(7), 0
		weights, held, ranges := make([]int, n), make([]int, n), make([][]string, n)
		before := make([]int, placement.SlotCount)
		for first := 0; first < placement.SlotCount; {
			last, owner := min(first+random.IntN(4000), placement.SlotCount-1), random.IntN(n+1) // n is a removed server
			if first == 0 {
				owner = 0
			}
			if owner < n {
				ranges[owner], held[owner] = append(ranges[owner], fmt.Sprintf("%d-%d", first, last)), held[owner]+last-first+1
			}
			for ; first <= last; first++ {
				before[first] = owner
			}
		}
		document := "pools:\n  p:\n    protocol: redis\n    placement: slots\n    servers:\n"
		for i := range weights {
			weights[i] = 1 + random.IntN(5)
			total += weights[i]
			document += fmt.Sprintf("      - address: h:%d\n        weight: %d\n", i+1, weights[i])
			if ranges[i] != nil {
				document += "        slots: " + strings.Join(ranges[i], ",") + "\n"
			}
		}

		balanced, moved, err := Rebalance([]byte(document), "p")
		if err != nil {
			t.Fatalf("%v\n%s", err, document)
		}
		counts, changed := make([]int, n), 0
		pool := mustParse(t, string(balanced)).Pools[0]
		for slot, key := range keyOfSlot {
			owner := pool.Place(key)
			if counts[owner]++; owner != before[slot] {
				changed++
			}
		}
		for i, count := range counts {
			if off := count*total - placement.SlotCount*weights[i]; off <= -total || off >= total {
				t.Fatalf("server %d has %d slots:\n%s", i, count, balanced)
			}
		}
		if fewest := fewestMoves(weights, held); changed != fewest || moved != fewest {
			t.Fatalf("%d slots moved and %d were reported, but %d would do:\n%s", changed, moved, fewest, document)
		}
		if again, moved, _ := Rebalance(balanced, "p"); moved != 0 || string(again) != string(balanced) {
			t.Fatalf("a second run moved %d slots of\n%s", moved, balanced)
		}
	}
}

func TestRebalanceNamesWhatItCannotDo(t *testing.T) {
	const document = `pools:
  ring: {protocol: redis, servers: [{address: 'a:1'}]}
  cluster: {protocol: redis, cluster: ['b:1']}
  twice: {protocol: redis, placement: slots, servers: [{address: 'c:1', slots: 0-16383}, {address: 'd:1', slots: ""}]}
`
	for _, test := range []struct{ document, pool, want string }{
		{document, "rnig", `the nearest is "ring"`},
		{document, "ring", "line 2: pools.ring.placement: only slots"},
		{document, "cluster", "line 3: pools.cluster.cluster: Redis Cluster keeps its own slots"},
		{strings.Replace(document, `""`, "5", 1), "twice", "line 4: pools.twice.servers[1].slots: slot 5 already belongs to c:1"},
		{"pools: {}", "p", "there must be 1 to"},
	} {
		if _, _, err := Rebalance([]byte(test.document), test.pool); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want %s", test.pool, err, test.want)
		}
	}
}
