package placement

import (
	"slices"
	"strconv"
	"testing"
)

func TestPackingKeepsEveryArcsOwner(t *testing.T) {
	for _, count := range []int{2, 3, 5, 256, 257, MaxServers} {
		servers := make([]Server, count)
		for i := range servers {
			servers[i] = Server{Name: strconv.Itoa(i), Weight: 1}
		}
		if !slices.Equal(newRing(servers).owners(), deal(servers, ringArcs)) {
			t.Errorf("the ring of %d servers differs from what was dealt", count)
		}
	}
}

func TestOnlyTheSameServersShareARing(t *testing.T) {
	first := sharedRing([]Server{{"a", 1}, {"b", 1}})
	if sharedRing([]Server{{"a", 1}, {"b", 1}}) != first {
		t.Error("the ring was built twice")
	}
	for _, servers := range [][]Server{{{"b", 1}, {"a", 1}}, {{"a", 1}, {"b", 2}}, {{"a", 1}, {"c", 1}}} {
		if sharedRing(servers) == first {
			t.Errorf("%v got the ring of other servers", servers)
		}
	}
}

func BenchmarkNewRing(b *testing.B) {
	for b.Loop() {
		newRing([]Server{{"a", 1}, {"b", 1}, {"c", 1}})
	}
}
