package pool

import (
	"bytes"
	"context"
	"maps"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
)

// A managed service fails over by pointing its address at a new primary, and may
// leave the connections to the old one open. So each connection to a fixed address
// asks its server's role now and then. One that finds a replica is kept until the
// RoleFinder finds that the address leads to a primary, which it may never do.

// A shared connection asks this often, and half as often while it has no clients.
const roleInterval = time.Second

const demoted = "is now a replica, and its address leads to another server"

type role uint8

const (
	roleUnknown role = iota
	rolePrimary
	roleReplica
)

// roleQuestions are tried in turn, by whether the connection speaks RESP3. No ACL
// can deny HELLO, but Redis 5 lacks it.
var roleQuestions = map[bool][][]byte{
	false: {resp.AppendCommand(nil, "HELLO", "2"), resp.AppendCommand(nil, "ROLE")},
	true:  {resp.AppendCommand(nil, "HELLO", "3")},
}

// roleIn reads the reply to one of roleQuestions.
func roleIn(reply []byte) role {
	_, rest, isHello := bytes.Cut(reply, []byte("$4\r\nrole\r\n"))
	if !isHello {
		_, rest, _ = bytes.Cut(reply, []byte("\r\n"))
	}
	switch {
	case protocol.HasAnyPrefix(rest, "$6\r\nmaster\r\n"):
		return rolePrimary
	case protocol.HasAnyPrefix(rest, "$7\r\nreplica\r\n", "$5\r\nslave\r\n"):
		return roleReplica
	}
	return roleUnknown
}

// roleCheck is what a backend knows of the role of the server that it is connected to.
type roleCheck struct {
	backend  *Backend
	call     Call
	asking   bool
	requests uint64 // the backend's count at the last round
	roleState
}

// roleState is about one connection.
type roleState struct {
	question     int // the first that the server may know
	answered     bool
	sawReadOnly  bool          // an error reply since the last check spoke of a replica
	nextAskAt    time.Duration // until when such a reply prompts no question
	replicaSince time.Duration // zero unless it is one
}

// CheckRole has the server's role looked at before the calls that follow.
func (b *Backend) CheckRole() {
	if b.target.needsPrimary() {
		b.role.ask()
	}
}

// round runs on a shared backend, at moments that all have in common, so that an
// idle loop wakes once for them all.
func (r *roleCheck) round() {
	b := r.backend
	if b.link != nil {
		r.schedule()
		r.ask()
	}
}

func (r *roleCheck) schedule() {
	b, interval := r.backend, roleInterval
	if r.requests == b.stats.requests {
		interval *= 2
	}
	r.requests = b.stats.requests
	b.loop.Schedule(&b.roleDue, b.loop.Now().Truncate(interval)+interval)
}

func (r *roleCheck) ask() {
	b := r.backend
	if r.asking {
		return
	}
	wire := b.codec.Heartbeat()
	if questions := roleQuestions[b.target.RESP3]; r.question < len(questions) {
		wire = questions[r.question]
	}
	r.asking, r.call = true, Call{To: r}
	r.call.Exchange.Expect(protocol.Pong)
	b.send(&r.call, wire)
}

// noteError looks at an error reply. A script can make up any, so it only prompts
// the question.
func (r *roleCheck) noteError(reply []byte) {
	b := r.backend
	if !b.target.needsPrimary() || !protocol.HasAnyPrefix(reply, "-READONLY ", "-MASTERDOWN ") {
		return
	}
	if r.sawReadOnly = true; b.loop.Now() >= r.nextAskAt {
		r.nextAskAt = b.loop.Now() + minRoleCheckPause
		r.ask()
	}
}

// Receive implements Receiver.
func (r *roleCheck) Receive(outcome Reply) {
	b := r.backend
	r.asking = false
	if outcome.Err != nil || b.link == nil {
		return
	}
	b.link.dropDeadlineIfIdle()
	if !r.answered && !b.isPrivate() && b.linksEnded > 0 {
		b.group.checkPrivate() // whatever broke the last connection may have cut theirs in silence
	}
	r.answered = true
	reply := outcome.Bytes()
	hidesRole := r.question == len(roleQuestions[b.target.RESP3])
	switch found := roleIn(reply); {
	case found == rolePrimary:
		r.sawReadOnly, r.replicaSince = false, 0
	case found == roleReplica, hidesRole && r.sawReadOnly:
		r.foundReplica(hidesRole)
	case !hidesRole && (!r.call.Exchange.Failed || protocol.HasAnyPrefix(reply, "-ERR ", "-NOPERM ")):
		r.question++
		r.ask()
	}
}

func (r *roleCheck) foundReplica(hidesRole bool) {
	b := r.backend
	now := b.loop.Now()
	if r.replicaSince == 0 {
		r.replicaSince = now
	}
	if b.link.openedAt < b.group.primaryAt {
		b.leave(demoted)
		return
	}
	// A pool may point at a replica on purpose. Then no write is refused, and checks get rare.
	pause := min((now-r.replicaSince)/4, maxRoleCheckPause)
	if r.sawReadOnly {
		r.sawReadOnly, pause = false, 0
	}
	b.options.RoleFinder.check(b.target, pause, hidesRole)
}

// The time between two checks of one address.
const (
	minRoleCheckPause = roleInterval * 3 / 4
	maxRoleCheckPause = 30 * time.Second
)

// A RoleFinder finds out, for all loops of a process, whether an address that led to a
// replica now leads to a primary. Each check takes a connection of its own.
type RoleFinder struct {
	mu        sync.Mutex
	loops     []*Options
	checkedAt map[string]time.Time // by address, for maxRoleCheckPause
}

// Serve has a loop's backends use the finder, and hear what it finds.
func (f *RoleFinder) Serve(loop *Options) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.loops, loop.RoleFinder = append(f.loops, loop), f
}

// check does nothing within pause of the last. With assumePrimary, a server that
// does not tell its role counts as a primary.
func (f *RoleFinder) check(target Target, pause time.Duration, assumePrimary bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.checkedAt[target.Address]) < max(pause, minRoleCheckPause) {
		return
	}
	if f.checkedAt == nil {
		f.checkedAt = map[string]time.Time{}
	}
	maps.DeleteFunc(f.checkedAt, func(_ string, at time.Time) bool { return time.Since(at) > maxRoleCheckPause })
	f.checkedAt[target.Address] = time.Now()
	loops := f.loops
	go func() {
		found, err := roleAt(OrUnscoped(loops[0].Scope), loops[0].Resolver, target)
		if err != nil || found == roleReplica || found == roleUnknown && !assumePrimary {
			return
		}
		for _, loop := range loops {
			loop.Loop.Post(func() { loop.groups[target.Address].foundPrimary(loop.Loop.Now()) })
		}
	}()
}

func roleAt(ctx context.Context, resolver Resolver, target Target) (role, error) {
	socket, _, err := connect(ctx, resolver, target)
	if err != nil {
		return roleUnknown, err
	}
	conn := newConn(socket, target.Protocol, maxHandshakeReply)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	for _, question := range roleQuestions[target.RESP3] {
		replies, err := conn.Do(ctx, Request{Wire: question})
		if err != nil {
			return roleUnknown, err
		}
		if found := roleIn(replies[0]); found != roleUnknown {
			return found, nil
		}
	}
	return roleUnknown, nil
}
