package discovery

import (
	"context"
	"errors"
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// An answer counts once it has come minRepeats times in a row. Each further change
// among the last 32 answers adds as many, up to maxRepeats.
const (
	minRepeats = 3
	maxRepeats = 12
)

var errFlapping = errors.New("the answer from DNS keeps changing")

// A reading is what the look-ups of one source have shown so far.
type reading struct {
	answer  answer
	repeats int
	changes uint32 // a bit for each recent answer that differed from the one before
	failure error  // of the last look-up
}

// then returns the reading after one more look-up.
func (r reading) then(found answer, err error) reading {
	if r.failure = err; err != nil {
		r.repeats = 0
		return r
	}
	if r.changes <<= 1; !slices.Equal(found, r.answer) {
		if r.answer != nil {
			r.changes |= 1
		}
		r.answer, r.repeats = found, 0
	}
	r.repeats = min(r.repeats+1, maxRepeats)
	return r
}

func (r reading) steady() bool {
	return r.repeats >= min(minRepeats*max(bits.OnesCount32(r.changes), 1), maxRepeats)
}

// problem is nil for an answer that is only too new.
func (r reading) problem() error {
	if r.failure == nil && !r.steady() && bits.OnesCount32(r.changes) >= maxRepeats/minRepeats {
		return errFlapping
	}
	return r.failure
}

// A watch asks DNS about one pool, again and again.
type watch struct {
	source routing.Discovery
	stop   context.CancelFunc
	latest atomic.Pointer[reading]
	// accepted names the answer that an operator has let through.
	accepted string
}

func startWatch(ctx context.Context, source routing.Discovery, changed wakeup.Signal) *watch {
	w := &watch{source: source}
	w.latest.Store(&reading{})
	ctx, w.stop = context.WithCancel(ctx)
	go func() {
		for ; ctx.Err() == nil; wakeup.Sleep(ctx, source.Interval) {
			w.latest.Store(new(w.latest.Load().then(lookUp(ctx, source))))
			changed.Send()
		}
	}()
	return w
}
