package routing

// LayoutMarks is how many places of a pool's key space a Layout looks at.
const LayoutMarks = 128

// A Layout is a picture of how a pool shares out its keys.
type Layout struct {
	Placement Placement `json:"placement"`
	// Shares has each server's part of the key space, as in Pool.Servers.
	Shares []float64 `json:"shares"`
	// Owners has the server's index at evenly spaced places of the ring or the
	// slots. It is empty for a placement that has neither.
	Owners []int `json:"owners,omitempty"`
}

// Layout reads the whole ring, so it is not for the request path.
func (p *Pool) Layout() Layout {
	layout := Layout{Placement: p.Placement, Shares: make([]float64, len(p.Servers))}
	if owners := positions(p.placer); owners != nil {
		for position, owner := range owners {
			layout.Shares[owner] += 1 / float64(len(owners))
			if position%(len(owners)/LayoutMarks) == 0 {
				layout.Owners = append(layout.Owners, int(owner))
			}
		}
		return layout
	}
	if k, ok := p.placer.(*ketama); ok {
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
	var total float64
	for _, server := range p.Servers {
		total += float64(server.Weight)
	}
	for i, server := range p.Servers {
		layout.Shares[i] = float64(server.Weight) / total
	}
	return layout
}
