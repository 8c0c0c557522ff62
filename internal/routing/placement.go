package routing

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// setPlacement checks what the document says of placement, and builds the pool's Map.
func (p *Pool) setPlacement(scheme placement.Scheme, specs []serverSpec, list yamlfile.Position) error {
	servers := p.weights()
	if err := setCh3Weights(servers, scheme.Algorithm, specs, list); err != nil {
		return err
	}
	if slices.ContainsFunc(specs, serverSpec.listsSlots) {
		table, err := assignSlots(specs, list)
		if err == nil {
			p.Map = table.Map(scheme, servers)
		}
		return err
	}
	if scheme.Algorithm.FromTwemproxy() {
		names := make(map[string]bool)
		for i, spec := range specs {
			name := twemproxyName(spec)
			if names[name] {
				return list.Index(i).Errorf("%s would know two servers as %q", scheme.Algorithm, name)
			}
			servers[i].Name, names[name] = name, true
		}
	}
	p.Map = placement.New(scheme, servers)
	return nil
}

func (p *Pool) weights() []placement.Server {
	servers := make([]placement.Server, len(p.Servers))
	for i, server := range p.Servers {
		servers[i] = placement.Server{Name: server.Name, Weight: server.Weight}
	}
	return servers
}

func twemproxyName(server serverSpec) string {
	if server.Name != "" {
		return server.Name
	}
	network, addr := SplitAddress(server.Address)
	if network == "unix" {
		return addr + ":"
	}
	// twemproxy writes an IPv6 host without brackets.
	return strings.TrimSuffix(strings.NewReplacer("[", "", "]", "").Replace(addr), ":11211")
}

func (s serverSpec) listsSlots() bool { return s.Slots != nil }

// claimSlots returns the owners that the servers spell out, gaps and all.
func claimSlots(servers []serverSpec, list yamlfile.Position) (*placement.SlotTable, error) {
	table := (*placement.SlotTable)(slices.Repeat([]uint16{placement.Unowned}, placement.SlotCount))
	for i, server := range servers {
		at := list.Index(i).Key("slots")
		if server.Slots == nil {
			return nil, at.Errorf(`give slots to every server or to none; "" leaves this one empty`)
		}
		if strings.TrimSpace(*server.Slots) == "" {
			continue
		}
		for text := range strings.SplitSeq(*server.Slots, ",") {
			r, err := ParseSlotRange(text)
			if err != nil {
				return nil, at.Errorf("%v", err)
			}
			for slot := r.First; slot <= r.Last; slot++ {
				if owner := table[slot]; owner != placement.Unowned {
					return nil, at.Errorf("slot %d already belongs to %s", slot, servers[owner].Address)
				}
				table[slot] = uint16(i)
			}
		}
	}
	return table, nil
}

// assignSlots builds the table that the servers spell out.
func assignSlots(servers []serverSpec, list yamlfile.Position) (*placement.SlotTable, error) {
	table, err := claimSlots(servers, list)
	if err != nil {
		return nil, err
	}
	if first := slices.Index(table[:], placement.Unowned); first >= 0 {
		last := first
		for last+1 < placement.SlotCount && table[last+1] == placement.Unowned {
			last++
		}
		return nil, list.Errorf("no server has slots %d-%d", first, last)
	}
	return table, nil
}

// ParseSlotRange reads "5" or "5-9".
func ParseSlotRange(text string) (SlotRange, error) {
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.Atoi(strings.TrimSpace(from))
	last, lastErr := strconv.Atoi(strings.TrimSpace(to))
	if firstErr != nil || lastErr != nil || first > last || last >= placement.SlotCount {
		return SlotRange{}, fmt.Errorf("%.32q is not a slot or a rising range within 0-%d", text, placement.SlotCount-1)
	}
	return SlotRange{first, last}, nil
}
