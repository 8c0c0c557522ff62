package replica

import (
	"errors"
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// readingLife is how long a loop reckons a server's time from one reading.
const readingLife = time.Minute

// A server is one of a replicated pool, as one loop has it under one plan.
type server struct {
	stage.Server
	*health
	group   *group
	name    string
	state   plan.ReplicaState
	process plan.Process // the run that has its keys, or 0 if the plan does not say
	tag     tag
	local   bool // in the proxy's zone
	traffic *traffic

	// Each plan has checks of its own, since those keep its barrier waiting for what follows them.
	checking bool
	waiting  []func(*pool.Error) // one for each write or repair in flight, at most
}

// health is what a loop knows of a server from plan to plan. It asks on each new
// connection, since a server can restart, empty, faster than any probe would notice.
type health struct {
	checked    bool
	connection uint64 // on which it was
	found      plan.Process
	time       int64 // on the server's clock, at readAt
	readAt     time.Duration
	stale      bool // the time must be read again

	// suspected is set from a failure until the next good check. Reads go elsewhere meanwhile.
	suspected   bool
	suspectedAt time.Duration
}

// current reports whether the last check was of the connection that requests now use.
func (s *server) current() bool { return s.checked && s.connection == s.Connection() }

// trusted reports whether replies now come from the run of the server that has its keys.
func (s *server) trusted() bool { return s.current() && !s.restarted() }

func (s *server) restarted() bool { return s.current() && s.process != 0 && s.found != s.process }

// unprobed is as in plan.Replication.
func (s *server) unprobed() bool { return s.process == 0 && s.state == plan.InService }

// healthy reports whether the server is worth a reader's time. If not, it has it checked.
func (s *server) healthy() bool {
	if !s.Available() || s.restarted() {
		s.suspect()
		return false
	}
	if s.suspected {
		s.check()
	}
	return !s.suspected
}

func (s *server) suspect() {
	if !s.suspected {
		s.suspected, s.suspectedAt = true, s.group.env.Now()
		s.group.alerts.Suspect(s.group.Pool.Name)
	}
}

// ready reports whether a fill can start at once.
func (s *server) ready() bool {
	return s.current() && !s.suspected && !s.stale && s.group.env.Now()-s.readAt < readingLife
}

// await calls then once the server has been checked, which may be at once.
func (s *server) await(then func(*pool.Error)) {
	if s.ready() {
		then(nil)
		return
	}
	s.waiting = append(s.waiting, then)
	s.check()
}

// check is answered before any request that follows it.
func (s *server) check() {
	if s.checking {
		return
	}
	s.checking = true
	store.ReadStats().Run(s, func(reply store.Reply) {
		stats := store.ParseStats(reply.Value)
		now, err := stats.Time()
		var failure *pool.Error
		if s.checking = false; reply.Err != nil {
			failure = s.blame(reply.Err)
		} else if err != nil {
			failure = s.blame(err)
		} else {
			s.checked, s.connection, s.found = true, s.Connection(), stats.Process()
			s.time, s.readAt, s.stale = now, s.group.env.Now(), false
		}
		// Each failure is news, as the proxy's probes stop when they pass.
		if failure != nil || s.restarted() {
			s.suspect()
			s.group.alerts.Suspect(s.group.Pool.Name)
		} else {
			s.suspected = false
		}
		waiting := s.waiting
		s.waiting = nil
		for _, then := range waiting {
			then(failure)
		}
	})
}

// layout has placeholders expire by the server's own clock.
func (s *server) layout() store.Replicas {
	layout := store.ReplicasAt(s.time + int64((s.group.env.Now()-s.readAt)/time.Second))
	layout.Room = s.group.room
	return layout
}

// newFill returns one of a key on this server, which must be ready.
func (s *server) newFill(key []byte, over store.Outcome, read func(put func(store.Reply)), done func(store.Reply)) *store.Fill {
	return &store.Fill{
		Target: s, Layout: s.layout(), Slot: store.Slot{Key: key}, Over: over,
		Read: func(put func(store.Reply)) {
			read(func(source store.Reply) {
				s.traffic.writeBytes += uint64(len(source.Value))
				put(source)
			})
		},
		Done: func(reply store.Reply) {
			s.noteFill(reply)
			done(reply)
		},
	}
}

// noteFill takes the outcome of a fill on this server, or of its claim.
func (s *server) noteFill(reply store.Reply) {
	if reply.Err != nil {
		s.group.alerts.FillFailed()
	}
	switch reply.Outcome {
	case store.Unanswered:
		s.suspect()
	case store.Absent: // the placeholder may have been dead on arrival
		s.stale = true
	}
}

// readSource reads a key from its primary, for a fill.
func (s *server) readSource(key []byte, then func(store.Reply)) {
	store.Replicas{}.Peek(key).Run(s, func(source store.Reply) {
		s.traffic.readBytes += uint64(len(source.Value))
		then(s.vouchFor(source))
	})
}

// vouchFor takes what a primary has just said of a key, and fails it if that may be a new process.
func (s *server) vouchFor(source store.Reply) store.Reply {
	if source.Outcome == store.Unanswered {
		s.suspect()
	} else if !s.trusted() {
		return store.Reply{Outcome: store.Unanswered, Err: s.untrusted()}
	}
	return source
}

func (s *server) untrusted() *pool.Error {
	return &pool.Error{Failure: pool.Unavailable, Message: fmt.Sprintf("server %q may have restarted, and lost its keys", s.name)}
}

// blame words a failure of the server's for a client.
func (s *server) blame(err error) *pool.Error {
	if failure, ok := errors.AsType[*pool.Error](err); ok {
		return failure
	}
	return &pool.Error{Failure: pool.Disconnected, Message: fmt.Sprintf("server %q cannot hold a replica: %v", s.name, err)}
}
