package etcd

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// maxHeadStart is how long before its lease ends a proxy begins to ask the witnesses.
	maxHeadStart = 2500 * time.Millisecond
	// firstAnswers is how long the witnesses get to answer when a lease is found to be gone before its time.
	firstAnswers = stamp.Period / 4
)

// A permit says until when a member may serve: while its lease lasts, and then
// while the witnesses confirm its claim. They are asked only when that is needed.
type permit struct {
	*fleet.Follower
	// headStart is 0 under on_detach: refuse.
	headStart time.Duration

	mu          sync.Mutex
	leased      time.Time
	confirmed   time.Time
	claims      []plan.Claim
	startAsking *time.Timer
	stop        context.CancelFunc // nil while nobody is asked
}

// setLease says until when the proxy is surely attached.
func (p *permit) setLease(deadline time.Time) {
	p.Update(func(s *fleet.State) { s.AttachedUntil = deadline })
	p.mu.Lock()
	defer p.mu.Unlock()
	if soon := deadline.Add(firstAnswers); p.mayConfirm() && deadline.Before(p.leased) {
		deadline = slices.MinFunc([]time.Time{soon, p.leased}, time.Time.Compare)
	}
	p.leased = deadline
	p.review()
}

// setClaims takes all that the roster may hold for this proxy, oldest first.
func (p *permit) setClaims(claims []plan.Claim) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.claims = claims; len(claims) == 0 {
		p.confirmed = time.Time{}
	}
	p.stopAsking()
	p.review()
}

func (p *permit) mayConfirm() bool { return p.headStart > 0 && len(p.claims) > 0 }

// review has the witnesses asked from headStart before the lease ends, and not earlier.
func (p *permit) review() {
	p.extend()
	if p.startAsking != nil {
		p.startAsking.Stop()
	}
	switch wait := time.Until(p.leased) - p.headStart; {
	case !p.mayConfirm():
	case wait > 0:
		p.stopAsking()
		p.startAsking = time.AfterFunc(wait, func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.review()
		})
	case p.stop == nil:
		var ctx context.Context
		ctx, p.stop = context.WithCancel(context.Background())
		verifier := &stamp.Verifier{
			Fleet: p.Stamps, Servers: p.Servers(), Claims: p.claims, MayServe: p.MayServe,
			Confirmed: func(until time.Time) { p.confirm(ctx, until) },
		}
		if view := p.State().View; view != nil {
			verifier.Restamped = stamp.Restorer(view)
		}
		go verifier.Run(ctx)
	}
}

func (p *permit) stopAsking() {
	if p.stop != nil {
		p.stop()
		p.stop = nil
	}
}

func (p *permit) confirm(asking context.Context, until time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if asking.Err() == nil && until.After(p.confirmed) {
		p.confirmed = until
		p.extend()
	}
}

func (p *permit) extend() {
	p.ServeUntil(slices.MaxFunc([]time.Time{p.leased, p.confirmed}, time.Time.Compare))
}
