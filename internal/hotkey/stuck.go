package hotkey

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// unreachableServers names the Unreachable in each pool that has them.
func (p *Policy) unreachableServers() map[string][]string {
	names := map[string][]string{}
	for _, id := range p.Unreachable {
		for _, place := range p.Table.PlacesOf(id) {
			names[place.Pool.Name] = append(names[place.Pool.Name], place.Pool.Servers[place.Server].Name)
		}
	}
	return names
}

// Withdraw takes the copies that writes may be waiting for one step towards their
// end: those with the promotions in stuck, and all on Unreachable servers. Any can
// be retired at any time. One that is retiring is dropped if applied, which must
// mean that every proxy starts its reads under the plan that has current.
func (p *Policy) Withdraw(current []plan.HotKey, stuck map[string]bool, applied bool) (next []plan.HotKey, changed bool) {
	unreachable := p.unreachableServers()
	next = slices.Clone(current)
	for i, key := range current {
		next[i].Copies = nil
		for _, held := range key.Copies {
			switch {
			case !stuck[held.Promotion] && !slices.Contains(unreachable[key.Pool], held.Server):
			case held.State != plan.CopyRetiring:
				held.State, changed = plan.CopyRetiring, true
			case applied:
				changed = true
				continue
			}
			next[i].Copies = append(next[i].Copies, held)
		}
	}
	return next, changed
}
