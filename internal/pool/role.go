package pool

import (
	"bytes"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
)

// A managed service fails over by pointing its address at a new primary, and may
// leave the connections to the old one open. So each connection to a fixed address
// asks its server's role now and then. One that finds a replica is kept until a
// scout finds that the address leads to a primary, which it may never do.

// A shared connection asks this often, and half as often while it has no clients.
const roleInterval = time.Second

type role uint8

const (
	roleUnknown role = iota
	rolePrimary
	roleReplica
)

// roleQuestions are tried in turn. No ACL can deny HELLO, but Redis 5 lacks it.
func roleQuestions(resp3 bool) [][]byte {
	if resp3 {
		return roleQuestions3
	}
	return roleQuestions2
}

var (
	roleQuestions2 = [][]byte{resp.AppendCommand(nil, "HELLO", "2"), resp.AppendCommand(nil, "ROLE")}
	roleQuestions3 = [][]byte{resp.AppendCommand(nil, "HELLO", "3")}
)

// roleIn reads the reply to one of roleQuestions.
func roleIn(reply []byte) role {
	_, rest, isHello := bytes.Cut(reply, []byte("$4\r\nrole\r\n"))
	if !isHello {
		_, rest, _ = bytes.Cut(reply, []byte("\r\n"))
	}
	switch {
	case hasPrefix(rest, "$6\r\nmaster\r\n"):
		return rolePrimary
	case hasPrefix(rest, "$7\r\nreplica\r\n", "$5\r\nslave\r\n"):
		return roleReplica
	}
	return roleUnknown
}

func hasPrefix(reply []byte, prefixes ...string) bool {
	for _, prefix := range prefixes {
		if bytes.HasPrefix(reply, []byte(prefix)) {
			return true
		}
	}
	return false
}

// needsPrimary is false where package topology finds out the roles.
func (t Target) needsPrimary() bool {
	return t.Protocol == protocol.Redis && !t.Cluster && !t.Sentinel && !t.Replica
}

// roleCheck is what a backend knows of the role of the server that it is connected to.
type roleCheck struct {
	backend  *Backend
	call     Call
	asking   bool
	requests uint64 // the backend's count at the last round
	roleFindings
}

// roleFindings are about one connection.
type roleFindings struct {
	question     int // the first that the server may know
	answered     bool
	complained   bool          // a reply since the last look spoke of a replica
	calmUntil    time.Duration // until when a complaint prompts no question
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
	b.loop.Schedule(&b.roleRound, b.loop.Now().Truncate(interval)+interval)
}

func (r *roleCheck) ask() {
	b := r.backend
	if r.asking {
		return
	}
	wire := b.codec.Heartbeat()
	if questions := roleQuestions(b.target.RESP3); r.question < len(questions) {
		wire = questions[r.question]
	}
	r.asking, r.call = true, Call{To: r}
	r.call.Exchange.Expect(protocol.Pong)
	b.send(&r.call, wire)
}

// hearError looks at an error reply. A script can make up any, so it only prompts
// the question.
func (r *roleCheck) hearError(reply []byte) {
	b := r.backend
	if !b.target.needsPrimary() || !hasPrefix(reply, "-READONLY ", "-MASTERDOWN ") {
		return
	}
	if r.complained = true; b.loop.Now() >= r.calmUntil {
		r.calmUntil = b.loop.Now() + minLookPause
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
	if !r.answered && b.release == nil && b.linksEnded > 0 {
		b.site.checkPrivate() // whatever broke the last connection may have cut theirs in silence
	}
	r.answered = true
	reply := outcome.Bytes()
	mute := r.question == len(roleQuestions(b.target.RESP3))
	switch found := roleIn(reply); {
	case found == rolePrimary:
		r.complained, r.replicaSince = false, 0
	case found == roleReplica, mute && r.complained:
		r.foundReplica(mute)
	case !mute && (!r.call.Exchange.Failed || hasPrefix(reply, "-ERR ", "-NOPERM ")):
		r.question++
		r.ask()
	}
}

func (r *roleCheck) foundReplica(mute bool) {
	b := r.backend
	now := b.loop.Now()
	if r.replicaSince == 0 {
		r.replicaSince = now
	}
	if b.link.openedAt < b.site.primaryAt {
		b.leave("is now a replica, and its address leads to another server")
		return
	}
	// A pool may point at a replica on purpose. Then nothing complains, and looks get rare.
	pause := min((now-r.replicaSince)/4, maxLookPause)
	if r.complained {
		r.complained, pause = false, 0
	}
	b.options.RoleFinder.look(b.target, pause, mute)
}
