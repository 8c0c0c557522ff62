// Package replica keeps each key of a memcached pool on several servers, any of which
// may be read. docs/replication.md has the behaviour.
//
// The first of a key's servers that is in service is its primary, and the others that
// take writes are its followers. Three rules keep every one of them fresh:
//
//   - A write runs on the primary alone. It is acknowledged once each follower has
//     a version that was read from the primary after it (write.go).
//   - A follower changes only by a store.Fill from the primary, whether for a write,
//     a read that found it lacking, or a sweep.
//   - Writes leave a server out only once no proxy reads it. It is emptied before any
//     reads it again, and refilled before any relies on it (step.go).
//
// Writes are held while a key may be changing primaries, so it never has two.
package replica

import (
	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// Feature returns replicated pools.
func Feature() feature.Feature {
	return feature.Feature{
		Step: feature.Step{Blocks: awaitsReturn, Advance: advance, Resume: resume, Wait: holdLeft},
		NewAgent: func(host feature.Host) feature.Agent {
			a := newAgent(host)
			return feature.Agent{Stages: a.stages, Follow: a.follow, Run: a.run, Metrics: a.metrics}
		},
	}
}
