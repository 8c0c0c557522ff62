package routing

import (
	"slices"
	"strconv"
	"testing"
)

func TestPackingKeepsEveryArcsOwner(t *testing.T) {
	for _, count := range []int{2, 3, 5, 256, 257, maxServers} {
		servers := make([]Server, count)
		for i := range servers {
			servers[i] = Server{Name: strconv.Itoa(i), Weight: 1}
		}
		if !slices.Equal(newRing(servers).owners(), deal(servers, ringArcs)) {
			t.Errorf("the ring of %d servers differs from what was dealt", count)
		}
	}
}
