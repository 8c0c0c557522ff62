package redismove

import (
	"context"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/pool"
)

// measure adds up what each destination with a limit is to get, before it gets
// anything. Finding out by trial would evict its own keys.
func (a *Attempt) measure(ctx context.Context) error {
	// Databases of one process share its memory.
	processOf := map[*destination]string{}
	for _, d := range a.destinations {
		if d.limited() {
			processOf[d] = d.info["run_id"]
		}
	}
	if len(processOf) == 0 {
		return nil
	}
	var mu sync.Mutex
	needs := map[string]int64{}
	err := each(ctx, a.AtOnce, a.sources, func(ctx context.Context, src *source) error {
		return src.Scan(ctx, func(keys [][]byte) error {
			keys = slices.DeleteFunc(keys, func(key []byte) bool { _, limited := processOf[src.leaves(key)]; return !limited })
			questions := make([]pool.Request, len(keys))
			for i, key := range keys {
				questions[i] = cmd("MEMORY", "USAGE", key)
			}
			replies, err := src.ask(ctx, questions...)
			mu.Lock()
			defer mu.Unlock()
			for i, reply := range replies {
				needs[processOf[src.leaves(keys[i])]] += reply.Int() + keyOverhead
			}
			return err
		})
	})
	if err != nil {
		return err
	}
	return each(ctx, a.AtOnce, a.destinations, func(ctx context.Context, d *destination) error {
		return d.check(ctx, needs[processOf[d]])
	})
}
