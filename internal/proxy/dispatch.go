package proxy

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// dispatch starts one request, or reports false if it must be offered again.
func (s *session) dispatch(req *protocol.Request) bool {
	if s.routes != s.worker.routes {
		s.bind()
	}
	switch {
	case req.Action != protocol.Forward:
		s.answerLocally(req)
	case s.home == nil:
		s.reject(req, protocol.ServerError, fmt.Sprintf("the routing table has no %s pool %q", s.listener.Protocol, s.listener.Pool))
	case s.worker.loop.Now() >= s.worker.serveUntil:
		s.reject(req, protocol.ServerError, "this proxy has lost contact with its fleet (etcd.on_detach is refuse)")
	case slices.ContainsFunc(req.Keys, protocol.IsReserved):
		s.reject(req, protocol.ClientError, "keys that start with "+protocol.ReservedPrefix+" are reserved for the proxy")
	case s.routes.staged:
		return s.forwardStaged(req)
	default:
		s.forward(req, nil)
	}
	return true
}

func (s *session) answerLocally(req *protocol.Request) {
	if req.Action == protocol.Close {
		s.ending = true
		if req.Cause != "" {
			s.logClose(closedBadInput, req.Cause)
		}
	}
	if s.home != nil {
		s.home.stats.countLocal(req.Rejected)
	}
	s.answer(req.Reply)
}

// bind moves the session, with nothing in flight, to the newest plan.
func (s *session) bind() {
	s.routes = s.worker.routes
	s.home = s.routes.byName[s.listener.Pool]
	if s.home != nil && s.home.table.Protocol != s.listener.Protocol {
		s.home = nil
	}
}

// forward sends a request to its servers. claimed, unless nil, marks the keys
// that go through stages.
func (s *session) forward(req *protocol.Request, claimed []bool) {
	if len(req.Keys) > 1 && req.Command.Split != protocol.NoSplit {
		s.sendSplit(req, claimed)
		return
	}
	server := s.sharedServer(req)
	if server == nil {
		return
	}
	r := s.begin(req, server.pool)
	r.pending = 1
	r.whole.prepare(r, server, req.Keys)
	r.whole.claimed = claimed != nil
	for _, key := range req.Keys {
		r.whole.sample(key, 0)
		r.whole.remember(key)
		if claimed != nil {
			r.guard(key)
		}
	}
	r.whole.send(req.Wire)
}

// sharedServer returns the server of all the request's keys, or refuses it.
func (s *session) sharedServer(req *protocol.Request) *serverRoute {
	if len(req.Keys) == 0 {
		return &s.home.servers[0]
	}
	server := s.routes.locate(s.home, req.Keys[0])
	for _, key := range req.Keys[1:] {
		if s.routes.locate(s.home, key) != server {
			s.reject(req, protocol.CrossServer, "Keys in request don't hash to the same slot")
			return nil
		}
	}
	return server
}

// reject refuses a request that was never sent.
func (s *session) reject(req *protocol.Request, kind protocol.ErrorKind, message string) {
	if s.home != nil {
		s.home.stats.countLocal(true)
	}
	if !req.Quiet {
		s.answer(s.errorReply(kind, message))
	}
}

// errorReply is valid until the worker's scratch space is next used.
func (s *session) errorReply(kind protocol.ErrorKind, message string) []byte {
	s.worker.scratch = s.codec.AppendError(s.worker.scratch[:0], kind, message)
	return s.worker.scratch
}

// answer queues a reply of the proxy's own behind those asked for earlier.
func (s *session) answer(reply []byte) {
	if s.head == nil || len(reply) == 0 {
		s.conn.Out.Append(reply)
		return
	}
	r := s.enqueue()
	r.finished = true
	r.hold(reply)
}
