package pool

import (
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"
)

// An addressGroup is one loop's backends for one address, whatever their pools and names.
// What one of them learns about the address concerns the others.
type addressGroup struct {
	backends  map[*Backend]struct{}
	primaryAt time.Duration // when the RoleFinder last found a primary there
}

func (b *Backend) joinGroup() {
	o := b.options
	if o.groups == nil {
		o.groups = map[string]*addressGroup{}
	}
	if b.group = o.groups[b.target.Address]; b.group == nil {
		b.group = &addressGroup{backends: map[*Backend]struct{}{}}
		o.groups[b.target.Address] = b.group
	}
	b.group.backends[b] = struct{}{}
}

func (b *Backend) leaveGroup() {
	if delete(b.group.backends, b); len(b.group.backends) == 0 {
		delete(b.options.groups, b.target.Address)
	}
}

// foundPrimary replaces the connections that lead to a replica. g may be nil.
func (g *addressGroup) foundPrimary(now time.Duration) {
	if g == nil {
		return
	}
	g.primaryAt = now
	for b := range g.backends {
		switch {
		case b.link == nil:
		case b.role.replicaSince != 0:
			b.leave(demoted)
		case !b.isPrivate() || b.link.idle():
			b.CheckRole()
		}
	}
}

// checkPrivate leaves out the busy connections: a question would wait behind a
// blocked command.
func (g *addressGroup) checkPrivate() {
	for b := range g.backends {
		if b.isPrivate() && b.link != nil && b.link.idle() {
			b.CheckRole()
		}
	}
}

// resolved replaces the connections to where the host name no longer leads.
func (g *addressGroup) resolved(peers []netip.Addr, askedAt time.Duration) {
	for b := range g.backends {
		if l := b.link; l != nil && l.openedAt <= askedAt && !slices.Contains(peers, l.peer) {
			b.leave("has moved to another address")
		}
	}
}

// leave gives up a connection that leads to the wrong server. A shared one first
// finishes its calls. A private one fails, so that its user starts afresh.
func (b *Backend) leave(why string) {
	l := b.link
	if b.isPrivate() {
		l.end(b.failure(Disconnected, why+"; the request may have taken effect"))
		b.afterLink()
	} else if !l.retiring {
		b.log.Info("reconnecting", zap.String("cause", "the server "+why))
		l.retire()
	}
}
