package discovery

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// An answer counts once it has come minRepeats times in a row. Each relapse, a change
// back to a recent answer, adds as many, up to maxRepeats. Changes to new answers
// add none, or a rolling restart would leave each pod out of reach for longer.
const (
	minRepeats = 3
	maxRepeats = 12
	memory     = 32 // answers
)

var errFlapping = errors.New("the answer from DNS keeps changing")

// A reading is what the look-ups of one source have shown so far.
type reading struct {
	answer  answer
	repeats int
	failure error // of the last look-up

	recent   [memory]uint64 // digests, the newest first
	relapses uint32         // a bit for each of those
	unsteady int            // answers since the last steady one
}

// then returns the reading after one more look-up.
func (r reading) then(found answer, err error) reading {
	if r.failure = err; err != nil {
		r.repeats = 0
		return r
	}
	digest := xxhash.New()
	for _, record := range found {
		fmt.Fprintln(digest, record.host, record.address)
	}
	if r.relapses <<= 1; !slices.Equal(found, r.answer) {
		if slices.Contains(r.recent[:], digest.Sum64()) {
			r.relapses |= 1
		}
		r.answer, r.repeats = found, 0
	}
	copy(r.recent[1:], r.recent[:])
	r.recent[0], r.repeats = digest.Sum64(), min(r.repeats+1, maxRepeats)
	if r.unsteady++; r.steady() {
		r.unsteady = 0
	}
	return r
}

func (r reading) steady() bool {
	return r.repeats >= min(minRepeats*(1+bits.OnesCount32(r.relapses)), maxRepeats)
}

// problem is nil for an answer that is only too new.
func (r reading) problem() error {
	if r.failure == nil && r.unsteady > maxRepeats {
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
