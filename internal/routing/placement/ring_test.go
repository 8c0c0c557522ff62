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
	first := sharedRing([]Server{{Name: "a", Weight: 1}, {Name: "b", Weight: 1}})
	if sharedRing([]Server{{Name: "a", Weight: 1}, {Name: "b", Weight: 1}}) != first {
		t.Error("the ring was built twice")
	}
	for _, servers := range [][]Server{{{Name: "b", Weight: 1}, {Name: "a", Weight: 1}}, {{Name: "a", Weight: 1}, {Name: "b", Weight: 2}}, {{Name: "a", Weight: 1}, {Name: "c", Weight: 1}}} {
		if sharedRing(servers) == first {
			t.Errorf("%v got the ring of other servers", servers)
		}
	}
}

func TestNoTableIsBuiltAgainForTheSameServers(t *testing.T) {
	servers := []Server{{Name: "a", Weight: 1}, {Name: "b", Weight: 1}}
	for _, scheme := range []Scheme{{Algorithm: Ring}, {Algorithm: Slots}, {Algorithm: Ketama, Hash: "md5"}} {
		first := New(scheme, servers)
		if scheme.Tag = "{}"; New(scheme, slices.Clone(servers)).placer != first.placer {
			t.Errorf("%s was built twice", scheme.Algorithm)
		}
		if New(scheme, append(servers[:2:2], Server{Name: "c", Weight: 1})).placer == first.placer {
			t.Errorf("%s was kept for other servers", scheme.Algorithm)
		}
	}
	if New(Scheme{Algorithm: Ketama, Hash: "md5"}, servers).placer == New(Scheme{Algorithm: Ketama, Hash: "murmur"}, servers).placer {
		t.Error("two hashes share a ketama ring")
	}
}

func BenchmarkNewRing(b *testing.B) {
	for b.Loop() {
		newRing([]Server{{Name: "a", Weight: 1}, {Name: "b", Weight: 1}, {Name: "c", Weight: 1}})
	}
}
