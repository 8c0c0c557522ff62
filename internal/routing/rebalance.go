package routing

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// Rebalance returns the document with a pool's slots shared out by weight, and
// how many changed hands, which is the fewest that can. In the input, a new
// server may lack slots, and those of a removed one may belong to nobody.
func Rebalance(document []byte, pool string) (balanced []byte, moved int, err error) {
	spec, root, err := decodeDocument(document)
	if err != nil {
		return nil, 0, err
	}
	if _, found := spec.Pools[pool]; !found && len(spec.Pools) > 0 {
		return nil, 0, fmt.Errorf("there is no pool %.64q; the nearest is %q", pool, yamlfile.Nearest(pool, slices.Sorted(maps.Keys(spec.Pools))))
	}
	at, specs := root.Key("pools").Key(pool), spec.Pools[pool].Servers
	claims := slices.Clone(specs)
	spelt := slices.ContainsFunc(specs, serverSpec.listsSlots)
	for i := range specs {
		claims[i].Slots, specs[i].Slots = cmp.Or(specs[i].Slots, new(string)), nil
	}
	table, err := newTable(spec, root)
	if err != nil {
		return nil, 0, err
	}
	p := table.Pool(pool)
	switch {
	case p.IsCluster():
		return nil, 0, at.Key("cluster").Errorf("Redis Cluster keeps its own slots; use redis-cli --cluster rebalance")
	case p.Discovery != nil:
		return nil, 0, at.Key("discovery").Errorf("the slots of servers from DNS are always dealt evenly")
	case p.Algorithm != placement.Slots:
		return nil, 0, at.Key("placement").Errorf("only slots can be rebalanced, and the placement is %s; change the weights instead", p.Algorithm)
	}
	owners := placement.DealSlots(p.weights())
	if spelt {
		if owners, err = claimSlots(claims, at.Key("servers")); err != nil {
			return nil, 0, err
		}
	}
	if moved = owners.EvenOut(p.weights()); moved == 0 && !slices.ContainsFunc(claims, func(s serverSpec) bool { return *s.Slots == "" }) {
		return document, 0, nil
	}
	balanced, err = yamlfile.SetInEach(document, []string{"pools", pool, "servers"}, "slots", spellSlots(owners[:], len(p.Servers)))
	return balanced, moved, err
}

// spellSlots returns each server's slots as the document writes them.
func spellSlots(owners []uint16, servers int) []string {
	ranges := make([][]string, servers)
	for first := 0; first < len(owners); {
		last := first
		for last+1 < len(owners) && owners[last+1] == owners[first] {
			last++
		}
		text := strconv.Itoa(first)
		if last > first {
			text += "-" + strconv.Itoa(last)
		}
		ranges[owners[first]] = append(ranges[owners[first]], text)
		first = last + 1
	}
	spelt := make([]string, servers)
	for i := range ranges {
		spelt[i] = strings.Join(ranges[i], ",")
	}
	return spelt
}
