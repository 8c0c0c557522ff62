package fleet

import (
	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// Turnover counts the keys of a pool that this proxy began to read from copies,
// and those for which it ceased to.
type Turnover struct{ Promotions, Demotions uint64 }

// turnoverAfter returns the counts once view follows s.View.
func (s State) turnoverAfter(view *plan.View) map[string]Turnover {
	if view == nil {
		return nil
	}
	counts := map[string]Turnover{}
	before, after := copiedKeys(s.View), copiedKeys(view)
	for _, pool := range view.Table.Pools {
		count := s.Turnover[pool.Name]
		count.Promotions += countMissing(after, before, pool.Name)
		count.Demotions += countMissing(before, after, pool.Name)
		counts[pool.Name] = count
	}
	return counts
}

func copiedKeys(view *plan.View) map[hotkey.Name]bool {
	copied := map[hotkey.Name]bool{}
	if view != nil {
		for _, key := range view.Plan.HotKeys {
			if len(key.ActiveServers()) > 0 {
				copied[hotkey.NameOf(&key)] = true
			}
		}
	}
	return copied
}

func countMissing(names, from map[hotkey.Name]bool, pool string) (n uint64) {
	for name := range names {
		if name.Pool == pool && !from[name] {
			n++
		}
	}
	return n
}
