package proxy

import "time"

// A backend connection is shared, so the proxy must take every reply as it
// comes, whether or not the client reads. The only brake is on asking: a client
// may wait for a window of values, which opens as replies come and narrows as
// they grow.
const (
	firstWindow = 32
	maxWindow   = 1024
	windowBytes = 8 << 20
	maxInFlight = 128 // requests

	// maxQueued bounds the requests that wait their turn behind a slow one.
	maxQueued = 4096

	// overdraft is the multiple of limits.client_buffer at which replies that
	// were already asked for are dropped too.
	overdraft = 3
)

// flow is the state of one client's back-pressure.
type flow struct {
	inFlight    int // requests
	awaited     int // values that they ask for
	window      int
	typicalSize int      // of a recent value; rises at once, falls slowly
	parked      int      // parts that wait to follow a redirect
	paced       *request // a long multi-get that has parts left to send
	buffered    int      // reply bytes not yet in the socket's queue
	budget      int      // of those, past which requests wait

	stalledAt   time.Duration // since when the next request has waited, or zero
	heldSince   time.Duration // since when it has been held, or zero
	unreadSince time.Duration // since when a full client has read nothing, or zero
}

func (f *flow) noteSize(bytes int) {
	f.typicalSize = max(bytes, f.typicalSize-f.typicalSize/16)
}

func (f *flow) hasRoom() bool { return f.awaited < f.window && f.awaited*f.typicalSize < windowBytes }

func (s *session) replyBytes() int { return s.flow.buffered + s.conn.Out.Len() }

// stall leaves the next request in the input.
func (s *session) stall() {
	switch s.state {
	case reading:
		s.state = awaitingRoom
	case suspended:
		s.state = awaitingCommand
	}
	if s.flow.stalledAt == 0 {
		s.flow.stalledAt = s.worker.loop.Now()
	}
	// A blocked command may wait for ever, and only reading on shows the client leave.
	if s.redis == nil || !s.redis.Blocked() || s.conn.Unread() > s.flow.budget {
		s.conn.Pause()
	}
	s.watchForStall()
}

func (s *session) resumeIfAble() {
	if !s.state.stalled() {
		return
	}
	if s.mayAdmit() {
		s.state = reading
		s.conn.Resume()
	} else if s.flow.unreadSince == 0 {
		s.watchForStall()
	}
}

// Sent implements netloop.Handler.
func (s *session) Sent(int) {
	s.flow.unreadSince = 0
	if s.state.stalled() || s.phase >= closing {
		s.resumeIfAble()
		s.watchForStall()
	}
}

// watchForStall closes a client that has stopped reading while its buffer is
// full or its connection is due to end.
func (s *session) watchForStall() {
	w, f := s.worker, &s.flow
	if unsent := s.conn.Out.Len(); s.phase == closed || unsent == 0 || s.phase < closing && s.replyBytes() < f.budget {
		f.unreadSince = 0
		return
	}
	if f.unreadSince == 0 {
		f.unreadSince = w.loop.Now()
	}
	if deadline := f.unreadSince + w.limits.StallTimeout; w.loop.Now() < deadline {
		w.loop.ScheduleBy(&s.timer, deadline)
		return
	}
	s.drop(closedStalled, "it read none of its replies for limits.stall_timeout")
}

// Charge implements pool.Account.
func (s *session) Charge(bytes int) bool {
	if s.phase == closed || s.replyBytes()+bytes > overdraft*s.worker.limits.ClientBuffer {
		s.flow.noteSize(windowBytes)
		return false
	}
	s.flow.buffered += bytes
	return true
}

// Refund implements pool.Account.
func (s *session) Refund(bytes int) { s.flow.buffered -= bytes }
