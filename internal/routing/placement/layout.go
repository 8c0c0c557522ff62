package placement

// LayoutMarks is how many places of the key space a Layout looks at.
const LayoutMarks = 128

// A Layout is a picture of how a Map shares out keys.
type Layout struct {
	Algorithm Algorithm `json:"placement"`
	// Shares has each server's part of the key space.
	Shares []float64 `json:"shares"`
	// Owners has the server's index at evenly spaced places of the ring or the
	// slots. It is empty for a placement that has neither.
	Owners []int `json:"owners,omitempty"`
}

// Layout reads the whole ring, so it is not for the request path.
//
//go:norace
func (m *Map) Layout() Layout {
	layout := Layout{Algorithm: m.Algorithm, Shares: make([]float64, len(m.servers))}
	if owners := positions(m.placer); owners != nil {
		for position, owner := range owners {
			layout.Shares[owner] += 1 / float64(len(owners))
			if position%(len(owners)/LayoutMarks) == 0 {
				layout.Owners = append(layout.Owners, int(owner))
			}
		}
		return layout
	}
	if k, ok := m.placer.(*ketama); ok {
		const hashes = 1 << 32
		var start uint64
		for _, point := range k.points {
			end := uint64(point.value) + 1
			layout.Shares[point.server] += float64(end-start) / hashes
			for uint64(len(layout.Owners))*(hashes/LayoutMarks) < end {
				layout.Owners = append(layout.Owners, int(point.server))
			}
			start = end
		}
		return layout
	}
	if pools, ok := m.placer.(poolPerZone); ok {
		for position, i := range pools[0].servers {
			layout.Shares[i] = positionalOf(pools[0].placer).share(position)
		}
		return layout
	}
	if p := positionalOf(m.placer); p != nil {
		for i := range layout.Shares {
			layout.Shares[i] = p.share(i)
		}
		return layout
	}
	total := float64(totalWeight(m.servers))
	for i, server := range m.servers {
		layout.Shares[i] = float64(server.Weight) / total
	}
	return layout
}
