package redismove

import (
	"context"
	"slices"
	"sync"

	"github.com/gomodule/redigo/redis"
)

// measure adds up what each destination with a limit is to get, before it gets
// anything. Finding out by trial would evict its own keys.
func (a *attempt) measure(ctx context.Context) error {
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
	err := each(ctx, a.AtOnce, a.feeds, func(ctx context.Context, f *feed) error {
		return f.Scan(ctx, func(keys [][]byte) error {
			keys = slices.DeleteFunc(keys, func(key []byte) bool { _, limited := processOf[f.leaves(key)]; return !limited })
			questions := make([]command, len(keys))
			for i, key := range keys {
				questions[i] = cmd("MEMORY", "USAGE", key)
			}
			replies, err := f.ask(ctx, questions...)
			mu.Lock()
			defer mu.Unlock()
			for i, reply := range replies {
				size, _ := redis.Int64(reply, nil)
				needs[processOf[f.leaves(keys[i])]] += size + keyOverhead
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
