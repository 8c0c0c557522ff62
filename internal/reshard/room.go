package reshard

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/memcachemove"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

const roomInterval = 500 * time.Millisecond

// roomWatch follows the memory of memcached destinations. It looks
// once before the copying, all through it, and last in the hold, when no write is
// left that could push a copy out.
type roomWatch struct {
	needed  bool
	skipped []string

	// These are under the sweeper's lock.
	fits      bool
	checkedIn string // the hold in which it last looked
	trouble   string
}

func newRoomWatch(view *plan.View) roomWatch {
	r := view.Plan.Reshard
	getsKeys := func(node *diff.Node) bool { return node.Destination && node.Protocol == protocol.Memcached }
	return roomWatch{needed: r.Coming() && slices.ContainsFunc(view.Change.Nodes, getsKeys), skipped: r.Abandoned}
}

// restrict holds back what the watch has not confirmed.
func (watch *roomWatch) restrict(report plan.ReshardReport) plan.ReshardReport {
	if !watch.needed {
		return report
	}
	report.Done = report.Done && watch.fits
	if report.FinishedHold != watch.checkedIn {
		report.FinishedHold = ""
	}
	report.Trouble = cmp.Or(report.Trouble, watch.trouble)
	return report
}

// measureRoom returns nil if there is nothing to watch, or the sweep is over.
func (w *sweeper) measureRoom(ctx context.Context) (room *memcachemove.Room) {
	w.mu.Lock()
	skipped, refused := slices.Concat(w.room.skipped, w.sweep.report.Dead), w.sweep.report.Refusal != ""
	w.mu.Unlock()
	skip := func(node *diff.Node) bool { return slices.Contains(skipped, node.Address) }
	absent := func(node *diff.Node) bool { return slices.Contains(w.sweep.out, node.ID) }
	measure := func() (err error) {
		room, err = memcachemove.Measure(ctx, w.sweep.change, skip, absent)
		return err
	}
	if !w.room.needed || refused || !w.retryRoom(ctx, measure) {
		return nil
	}
	return room
}

// estimateRoom follows the other checks, which delete strays and find dead sources.
func (w *sweeper) estimateRoom(ctx context.Context) {
	if room := w.measureRoom(ctx); room != nil && w.retryRoom(ctx, room.Obstacle) {
		w.confirmRoom("")
	}
}

// watchRoom returns when the sweep is over.
func (w *sweeper) watchRoom(ctx context.Context, room *memcachemove.Room) {
	check := func() error {
		ctx, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		return room.Check(ctx)
	}
	for {
		_, holdID, changed := w.agent.holding()
		if !w.retryRoom(ctx, check) {
			return
		}
		w.confirmRoom(holdID)
		await(ctx, changed, time.After(roomInterval))
	}
}

func (w *sweeper) confirmRoom(holdID string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.room.fits || w.room.checkedIn != holdID {
		w.urgent.Send()
	}
	w.room.fits, w.room.checkedIn, w.room.trouble = true, holdID, ""
}

// retryRoom tries until it succeeds, the edit is refused or ctx ends.
func (w *sweeper) retryRoom(ctx context.Context, try func() error) (succeeded bool) {
	for failures, since := 1, time.Now(); ; failures++ {
		err := try()
		if err == nil || ctx.Err() != nil {
			return ctx.Err() == nil
		}
		w.mu.Lock()
		w.room.fits, w.room.trouble = false, feature.Trouble(err.Error())
		switch {
		case errors.Is(err, move.ErrImpossible):
			w.sweep.Refuse(err.Error())
		case !w.agent.Attached(): // a proxy that has lost etcd may as well have lost the server
			since = time.Now()
		case failures >= minFailures && time.Since(since) >= giveUpAfter:
			w.sweep.Refuse("keys cannot be moved: " + err.Error())
		}
		refused := w.sweep.report.Refusal != ""
		w.mu.Unlock()
		if refused {
			return false
		}
		pause(ctx)
	}
}
