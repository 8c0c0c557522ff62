package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// sample is a sampled read whose size is not yet known.
type sample struct {
	ticket uint64
	item   int // its place among the part's keys
}

// sample costs most keys one decrement.
func (p *part) sample(key []byte, item int) {
	if p.claimed && p.renames(key) {
		return
	}
	counters := p.server.pool.stats
	if counters.untilSample--; counters.untilSample < 0 {
		p.takeSample(key, item)
	}
}

// unsampledSkip is how soon a pool that is not sampled looks again.
const unsampledSkip = 1024

func (p *part) takeSample(key []byte, item int) {
	bound := p.server.pool
	if bound.sampler == nil {
		bound.stats.untilSample = unsampledSkip
		return
	}
	write := p.request.command.Is(protocol.Write)
	ticket, skip := bound.sampler.Sample(bound.routes.Now(), key, write)
	if bound.stats.untilSample = skip; bound.combiner != nil {
		bound.combiner.Notice(key, write, skip+1)
		bound.combining = bound.combiner.Active()
	}
	if !write {
		p.sampled, p.samples = true, append(p.samples, sample{ticket, item})
	}
}

func (p *part) weighSamples(reply pool.Reply) {
	sizes := p.call.Exchange.Sizes
	for _, s := range p.samples {
		size := reply.Len()
		if s.item < len(sizes) {
			size = sizes[s.item]
		}
		p.server.pool.sampler.Weigh(s.ticket, size)
	}
	p.sampled, p.samples = false, p.samples[:0]
}
