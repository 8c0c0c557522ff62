package pool

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	minBackOff = 10 * time.Millisecond
	maxBackOff = 500 * time.Millisecond
	// freeAttempts is how many connections may die young before back-off starts.
	freeAttempts = 2

	// keepAliveInterval paces heartbeats on idle connections, and DNS checks.
	keepAliveInterval = 5 * time.Second
)

// dial connects in a goroutine, so that neither DNS nor a slow handshake holds
// up the loop.
func (b *Backend) dial() {
	go func() {
		var socket *netloop.Socket
		conn, peer, err := connect(OrUnscoped(b.options.Scope), b.options.Resolver, b.target)
		if err == nil {
			socket, err = netloop.Detach(conn)
		}
		if !b.loop.Post(func() { b.dialed(socket, peer, err) }) && err == nil {
			socket.Close()
		}
	}()
}

func (b *Backend) dialed(socket *netloop.Socket, peer netip.Addr, err error) {
	if b.closed {
		if err == nil {
			socket.Close()
		}
		return
	}
	now := b.loop.Now()
	l := &link{backend: b, peer: peer, openedAt: now, activeAt: now}
	l.partial = b.loop.Arena.NewQueue()
	if err == nil {
		l.conn, err = b.loop.Attach(socket, l)
	}
	if err != nil {
		b.backOff(err)
		return
	}
	if b.down != nil {
		b.log.Info("backend connected again")
	}
	b.link, b.down = l, nil
	b.stats.connects++
	l.calls, b.waiting = b.waiting, callQueue{}
	l.conn.Out.Move(&b.unsent, b.unsent.Len())
	l.conn.Flush()
	b.role.roleState = roleState{}
	asksRole := !b.isPrivate() && b.target.needsPrimary()
	if asksRole {
		b.role.schedule()
	}
	if _, _, named := b.target.hostName(); named || !asksRole { // the question serves as a heartbeat
		b.loop.Schedule(&b.keepAliveDue, now+keepAliveInterval)
	}
}

// linkLost redials at once, so that clients never notice an idle close, unless
// the server keeps dropping connections on arrival.
func (b *Backend) linkLost(l *link, cause error) {
	shortLived := !l.answered && b.loop.Now()-l.openedAt < maxBackOff
	if shortLived && b.attempts >= freeAttempts {
		b.backOff(cause)
		return
	}
	if !l.idle() || errors.Is(cause, errSurplusReply) {
		b.failed()
		b.log.Warn("backend connection lost", zap.Error(cause))
	}
	if b.attempts++; !shortLived {
		b.attempts = 0
	}
	b.afterLink()
}

// backOff fails calls at once until a later attempt connects.
func (b *Backend) backOff(cause error) {
	if b.down == nil {
		b.log.Warn("backend unavailable; retrying", zap.Error(cause))
	}
	b.failed()
	lack := b.target.lacksDatabase(cause)
	if b.isPrivate() {
		b.fatalCause = cmp.Or(lack, b.fatalCause)
		if refusal, ok := errors.AsType[*Refusal](cause); ok {
			b.noteFull(refusal.Reply)
		}
		b.afterLink()
		return
	}
	delay := min(minBackOff<<min(b.attempts, 10), maxBackOff)
	b.attempts++
	b.loop.Schedule(&b.redial, b.loop.Now()+delay/2+rand.N(delay/2))
	b.down = b.failure(Unavailable, cmp.Or(lack, "is unavailable"))
	b.failWaiting(b.down)
}

// keepAlive finds a silently dropped connection before a client does, and follows
// a host name that has moved.
func (b *Backend) keepAlive() {
	l := b.link
	if l == nil {
		return
	}
	now := b.loop.Now()
	b.loop.Schedule(&b.keepAliveDue, now+keepAliveInterval)
	switch {
	case !l.idle():
	case b.isPrivate() && b.target.needsPrimary(): // a replica passes on messages too
		b.CheckRole()
	case now-l.activeAt >= keepAliveInterval/2:
		b.sendHeartbeat(nil)
	}
	if host, _, named := b.target.hostName(); named && !b.isPrivate() {
		go func() {
			if peers, err := resolve(OrUnscoped(b.options.Scope), b.options.Resolver, host); err == nil {
				b.loop.Post(func() { b.group.resolved(peers, now) })
			}
		}()
	}
}

// afterLink redials a shared backend whose link has ended, and closes a private one.
func (b *Backend) afterLink() {
	if b.closed {
		return
	}
	if !b.isPrivate() {
		b.dial()
		return
	}
	b.Close()
	if b.listener != nil {
		b.listener.Lost()
	}
}

// A Pinger reports whether a server replies, before ctx ends, on a connection
// that an event loop already has. That tells a full server from a dead one: over
// TLS, a Redis at maxclients hangs up on newcomers just as a relay to nothing does.
type Pinger func(ctx context.Context, target Target) bool

// Ping sends a heartbeat, and then whether any reply came on answered, which
// must have room.
func (b *Backend) Ping(answered chan<- bool) { b.sendHeartbeat(pingReceiver(answered)) }

func (b *Backend) sendHeartbeat(to Receiver) {
	heartbeat := &Call{To: to}
	heartbeat.Exchange.Expect(protocol.Pong)
	b.send(heartbeat, b.codec.Heartbeat())
}

type pingReceiver chan<- bool

func (e pingReceiver) Receive(reply Reply) { e <- reply.Err == nil }
