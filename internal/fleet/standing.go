package fleet

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// maxHeadStart is how long before its lease ends a proxy begins to ask the witnesses.
	maxHeadStart = 2500 * time.Millisecond
	// handOver covers the first answers when a lease is found to be gone before its time.
	handOver = stamp.Period / 4
)

// A standing says until when a member may serve: while its lease lasts, and then
// while the witnesses confirm its claim. They are asked only when that is needed.
type standing struct {
	*follower
	// headStart is 0 under on_detach: refuse.
	headStart time.Duration

	mu        sync.Mutex
	leased    time.Time
	confirmed time.Time
	claims    []plan.Claim
	doubt     *time.Timer
	stop      context.CancelFunc // nil while nobody is asked
}

func (s *standing) setLease(deadline time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if soon := deadline.Add(handOver); s.mayConfirm() && deadline.Before(s.leased) {
		deadline = slices.MinFunc([]time.Time{soon, s.leased}, time.Time.Compare)
	}
	s.leased = deadline
	s.review()
}

// setClaims takes all that the roster may hold for this proxy, oldest first.
func (s *standing) setClaims(claims []plan.Claim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.claims = claims; len(claims) == 0 {
		s.confirmed = time.Time{}
	}
	s.stopAsking()
	s.review()
}

func (s *standing) mayConfirm() bool { return s.headStart > 0 && len(s.claims) > 0 }

func (s *standing) review() {
	s.extend()
	if s.doubt != nil {
		s.doubt.Stop()
	}
	switch calm := time.Until(s.leased) - s.headStart; {
	case !s.mayConfirm():
	case calm > 0:
		s.stopAsking()
		s.doubt = time.AfterFunc(calm, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.review()
		})
	case s.stop == nil:
		var ctx context.Context
		ctx, s.stop = context.WithCancel(context.Background())
		confirmer := &stamp.Confirmer{
			Fleet: s.stamps, Servers: s.servers(), Claims: s.claims, Entitled: s.entitled,
			Confirmed: func(until time.Time) { s.confirm(ctx, until) },
		}
		if view := s.State().View; view != nil {
			confirmer.Restamped = stamp.Restorer(view)
		}
		go confirmer.Run(ctx)
	}
}

func (s *standing) stopAsking() {
	if s.stop != nil {
		s.stop()
		s.stop = nil
	}
}

func (s *standing) confirm(asking context.Context, until time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if asking.Err() == nil && until.After(s.confirmed) {
		s.confirmed = until
		s.extend()
	}
}

func (s *standing) extend() {
	s.serveUntil(latest(s.leased, s.confirmed))
}
