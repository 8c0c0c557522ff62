package placement

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestListsTakeDistinctZonesFirst(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, algorithm := range []Algorithm{Ring, Slots, Rendezvous, Jump, Ketama, Modula} {
		servers, zones := make([]Server, 5), make([]string, 5)
		for i := range servers {
			servers[i] = Server{Name: fmt.Sprint("s", i), Weight: 1 + random.IntN(3)}
		}
		m := New(Scheme{Algorithm: algorithm, Hash: "fnv1a_64", Tag: "{}"}, servers)
		for factor := 2; factor <= len(servers); factor++ {
			for i := range zones {
				zones[i] = fmt.Sprint(random.IntN(3))
			}
			p, zoneCount := m.Replicate(factor, zones), distinct(zones)
			list := func(key string) []int { return p.List(nil, m.Place([]byte(key)), []byte(key)) }
			for n := range 100 {
				key := fmt.Sprint("k", n)
				holders, their := list(key), []string(nil)
				for _, i := range holders[:min(factor, zoneCount)] {
					their = append(their, zones[i])
				}
				var fault string
				switch {
				case len(holders) != factor || distinct(holders) != factor || holders[0] != m.Place([]byte(key)):
					fault = "is not its owner and other servers, up to the factor"
				case distinct(their) != len(their):
					fault = "repeats a zone too soon"
				case !slices.Equal(holders, list("x{"+key+"}y")):
					fault = "is not that of its hash tag"
				case p.Survives(func(i int) bool { return slices.Contains(holders, i) }):
					fault = "is said to survive its own loss"
				case !p.MayShare(holders[0], holders[factor-1]):
					fault = "has servers that are said to share no key"
				default:
					continue
				}
				t.Fatalf("%s, factor %d, zones %v: the list %v of %s %s", algorithm, factor, zones, holders, key, fault)
			}
		}
	}
}

func distinct[T int | string](items []T) int {
	return len(slices.Compact(slices.Sorted(slices.Values(items))))
}

func TestANewServerTakesKeysOnlyFromItsZone(t *testing.T) {
	servers, zones := []Server{{Name: "a1", Weight: 1}, {Name: "a2", Weight: 2}, {Name: "b1", Weight: 1}, {Name: "b2", Weight: 1}, {Name: "b3", Weight: 1}}, []string{"a", "a", "b", "b", "b"}
	const added, keys = 4, 1000
	for _, algorithm := range []Algorithm{Ring, Rendezvous} {
		before, after := New(Scheme{Algorithm: algorithm}, servers[:added]), New(Scheme{Algorithm: algorithm}, servers)
		was, is, taken := before.Replicate(2, zones[:added]), after.Replicate(2, zones), 0
		for n := range keys {
			key := fmt.Append(nil, "k", n)
			old := was.List(nil, before.Place(key), key)
			for _, i := range is.List(nil, after.Place(key), key) {
				if i == added {
					taken++
				} else if !slices.Contains(old, i) {
					t.Fatalf("%s: %s moved to %s, which is not new", algorithm, key, servers[i].Name)
				}
			}
		}
		if taken < keys/4 || taken > keys*2/5 {
			t.Errorf("%s: the third server of a zone took %d keys of %d", algorithm, taken, keys)
		}
	}
}
