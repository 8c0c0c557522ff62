package routing

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

var ownPlacements = []placement.Algorithm{placement.Ring, placement.Slots, placement.Rendezvous, placement.Jump}

func mustParse(t testing.TB, document string) *Table {
	t.Helper()
	table, err := Parse([]byte(document))
	if err != nil {
		t.Fatal(err)
	}
	return table
}

// poolOf builds a pool from "name" or "name, weight: N" entries.
func poolOf(t testing.TB, algorithm placement.Algorithm, servers ...string) *Pool {
	document := fmt.Sprintf("pools:\n p:\n  protocol: redis\n  placement: %s\n  servers:\n", algorithm)
	for i, server := range servers {
		document += fmt.Sprintf("  - {address: 'h:%d', name: %s}\n", i+1, server)
	}
	return mustParse(t, document).Pools[0]
}

func numbered(prefix string, n int) (names []string) {
	for i := range n {
		names = append(names, prefix+strconv.Itoa(i))
	}
	return names
}

func eachKey(n int, visit func(key []byte)) {
	key := append(make([]byte, 0, 32), "key:"...)
	for i := range n {
		visit(strconv.AppendInt(key, int64(i), 10))
	}
}

func holder(p *Pool, key []byte) string { return p.Servers[p.Place(key)].Name }

func TestBalanceAndGrowth(t *testing.T) {
	const keys = 1_000_000
	for _, algorithm := range ownPlacements {
		names := numbered("s", 10)
		before, after := poolOf(t, algorithm, names...), poolOf(t, algorithm, append(names, "new")...)
		counts, moved := make([]int, 10), 0
		eachKey(keys, func(key []byte) {
			from, to := before.Place(key), after.Place(key)
			counts[from]++
			if to == 10 {
				moved++
			} else if to != from {
				t.Fatalf("%s: %s moved between old servers", algorithm, key)
			}
		})
		if slices.Max(counts) > keys/10*107/100 || moved > keys/10 || moved < keys/12 {
			t.Errorf("%s: counts %v, moved %d", algorithm, counts, moved)
		}
	}
}

func TestSharesFollowWeights(t *testing.T) {
	for _, algorithm := range ownPlacements {
		pool := poolOf(t, algorithm, "a, weight: 100000", "b, weight: 300000", "c, weight: 600000")
		counts := make([]float64, 3)
		eachKey(100_000, func(key []byte) { counts[pool.Place(key)]++ })
		for i, server := range pool.Servers {
			if math.Abs(counts[i]*10/float64(server.Weight)-1) > 0.07 {
				t.Errorf("%s: counts %v", algorithm, counts)
			}
		}
	}
}

func TestOnlyARemovedServersKeysMove(t *testing.T) {
	for _, algorithm := range []placement.Algorithm{placement.Ring, placement.Slots, placement.Rendezvous} {
		// The order, and with it every address, changes too.
		before, after := poolOf(t, algorithm, "a", "b, weight: 3", "c", "d"), poolOf(t, algorithm, "d", "c", "a")
		eachKey(50_000, func(key []byte) {
			if from := holder(before, key); from != "b" && from != holder(after, key) {
				t.Fatalf("%s: %s moved", algorithm, key)
			}
		})
	}
}

// A change to these digests would strand every user's data.
func TestPlacementIsPinned(t *testing.T) {
	for algorithm, want := range map[placement.Algorithm]string{
		placement.Ring: "f0ffef7ee3a264b9", placement.Slots: "fb06c4106a1068bf", placement.Rendezvous: "d5d86ad55af10709", placement.Jump: "e8ad45cc491f1ff8",
	} {
		digest := sha256.New()
		for _, servers := range [][]string{numbered("s", 100), {"b, weight: 7", "a", "é, weight: 1000", "c, weight: 7"}} {
			pool := poolOf(t, algorithm, servers...)
			eachKey(20_000, func(key []byte) { fmt.Fprintln(digest, holder(pool, key)) })
		}
		if got := fmt.Sprintf("%.8x", digest.Sum(nil)); got != want {
			t.Errorf("%s: digest %s, want %s", algorithm, got, want)
		}
	}
}

func TestPlaceDoesNotAllocate(t *testing.T) {
	key := []byte("user:{12345}:profile")
	for _, algorithm := range append(ownPlacements, placement.Ketama, placement.Modula) {
		pool := poolOf(t, algorithm, "a", "b, weight: 2")
		if n := testing.AllocsPerRun(100, func() { pool.Route(key).Place(key) }); n != 0 {
			t.Errorf("%s: %v allocations", algorithm, n)
		}
	}
}

// The file records where nutcracker 0.5.0 on x86-64 sent each key.
func TestMatchesTwemproxy(t *testing.T) {
	data, err := os.ReadFile("testdata/twemproxy-placement.json")
	if err != nil {
		t.Fatal(err)
	}
	var cases []struct {
		Name, Hash, Distribution string
		HashTag                  string `json:"hash_tag"`
		Servers                  []string
		Keys                     map[string]int
	}
	if err := json.Unmarshal(data, &cases); err != nil || len(cases) == 0 {
		t.Fatal(len(cases), err)
	}
	for _, c := range cases {
		document := fmt.Sprintf("pools: {p: {protocol: redis, placement: %s, hash: %s, hash_tag: %q, servers: [", c.Distribution, c.Hash, c.HashTag)
		for _, server := range c.Servers {
			address, name, _ := strings.Cut(server, " ")
			colon := strings.LastIndex(address, ":")
			document += fmt.Sprintf("{name: %q, address: %q, weight: %s},", name, address[:colon], address[colon+1:])
		}
		pool := mustParse(t, document+"]}}").Pools[0]
		for key, want := range c.Keys {
			if got := pool.Place([]byte(key)); got != want {
				t.Errorf("%s: %q is on server %d, want %d", c.Name, key, got, want)
				break
			}
		}
	}
}

// Each iteration deals one more set of 10 random names.
func BenchmarkWorstShare(b *testing.B) {
	for _, algorithm := range []placement.Algorithm{placement.Ring, placement.Slots} {
		b.Run(string(algorithm), func(b *testing.B) {
			random, servers, worst := rand.New(rand.NewPCG(1, 2)), make([]placement.Server, 10), 0.0
			for b.Loop() {
				for i := range servers {
					servers[i] = placement.Server{Name: strconv.FormatUint(random.Uint64(), 36), Weight: 1}
				}
				dealt := placement.New(placement.Scheme{Algorithm: algorithm}, servers)
				worst = max(worst, slices.Max(dealt.Layout().Shares))
			}
			b.ReportMetric(worst*float64(len(servers)), "busiest/mean")
		})
	}
}

func BenchmarkPlace(b *testing.B) {
	var keys [][]byte
	eachKey(1<<16, func(key []byte) { keys = append(keys, slices.Clone(key)) })
	for _, algorithm := range append(ownPlacements, placement.Ketama, placement.Modula) {
		for _, n := range []int{10, 1000} {
			b.Run(fmt.Sprintf("%s/%d", algorithm, n), func(b *testing.B) {
				pool := poolOf(b, algorithm, numbered("s", n)...)
				for i := 0; b.Loop(); i++ {
					pool.Place(keys[i&(1<<16-1)])
				}
			})
		}
	}
}
