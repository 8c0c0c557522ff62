package chaos

import (
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/history"
)

// A write that failed may land on a server that the key has left, after the purge.
// It then counts as bypassing the fleet, so an edit that hands the key back is
// rejected. A run does what that asks of an operator, for such keys alone.

func isAboutStrays(rejection string) bool { return strings.Contains(rejection, "stray keys") }

func (l *load) keysOfFailedWrites() (keys []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.ops {
		switch o := &l.ops[i]; {
		case !o.Failed || o.Kind != history.Write:
		case isQueue(o.Key):
			keys = append(keys, o.Key+"waiting", o.Key+"job:"+o.Value)
		default:
			keys = append(keys, o.Key)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(keys)))
}

// removeStrays deletes keys from every server but their own, and applies the layout again.
func (r *rig) removeStrays(keys []string) {
	var newest published
	r.observer.note(func(e *evidence) { newest = e.plans[len(e.plans)-1] })
	for i, server := range r.servers {
		direct := &client{clock: r.clock, protocol: r.protocol, addr: server.Addr}
		for some := range slices.Chunk(keys, registers) {
			some = slices.DeleteFunc(slices.Clone(some), func(key string) bool {
				return slices.ContainsFunc(holders(newest.owner(key).Pool, key), func(at routing.Place) bool { return serverAt(at.Address()) == serverName(i) })
			})
			direct.exchange(deletes(some))
		}
		direct.close()
	}
	r.stored = false
	r.settle()
}
