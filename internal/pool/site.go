package pool

import (
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"
)

// A site is one loop's backends for one address, whatever their pools and names.
// What one of them learns about the address concerns the others.
type site struct {
	backends  map[*Backend]struct{}
	primaryAt time.Duration // when a scout last found a primary there
}

func (b *Backend) joinSite() {
	o := b.options
	if o.sites == nil {
		o.sites = map[string]*site{}
	}
	if b.site = o.sites[b.target.Address]; b.site == nil {
		b.site = &site{backends: map[*Backend]struct{}{}}
		o.sites[b.target.Address] = b.site
	}
	b.site.backends[b] = struct{}{}
}

func (b *Backend) leaveSite() {
	if delete(b.site.backends, b); len(b.site.backends) == 0 {
		delete(b.options.sites, b.target.Address)
	}
}

// foundPrimary replaces the connections that lead to a replica. s may be nil.
func (s *site) foundPrimary(now time.Duration) {
	if s == nil {
		return
	}
	s.primaryAt = now
	for b := range s.backends {
		switch {
		case b.link == nil:
		case b.role.replicaSince != 0:
			b.leave("is now a replica, and its address leads to another server")
		case b.release == nil || b.link.idle():
			b.CheckRole()
		}
	}
}

// checkPrivate leaves out the busy connections: a question would wait behind a
// blocked command.
func (s *site) checkPrivate() {
	for b := range s.backends {
		if b.release != nil && b.link != nil && b.link.idle() {
			b.CheckRole()
		}
	}
}

// resolved replaces the connections to where the host name no longer leads.
func (s *site) resolved(peers []netip.Addr, askedAt time.Duration) {
	for b := range s.backends {
		if l := b.link; l != nil && l.openedAt <= askedAt && !slices.Contains(peers, l.peer) {
			b.leave("has moved to another address")
		}
	}
}

// leave gives up a connection that leads to the wrong server. A shared one first
// finishes its calls. A private one fails, so that its user starts afresh.
func (b *Backend) leave(why string) {
	l := b.link
	if b.release != nil {
		l.end(b.failure(Disconnected, why+"; the request may have taken effect"))
		b.afterLink()
	} else if !l.retiring {
		b.log.Info("reconnecting", zap.String("cause", "the server "+why))
		l.retire()
	}
}
