package proxy

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// dispatch starts one request.
func (s *session) dispatch(req *protocol.Request) {
	if s.routes != s.worker.routes {
		s.bind()
	}
	switch req.Action {
	case protocol.Forward:
		s.forward(req)
	case protocol.Close:
		s.ending = true
		if req.Cause != "" {
			s.logClose(closedBadInput, req.Cause)
		}
		fallthrough
	default:
		if s.home != nil {
			s.home.stats.countLocal(req.Rejected)
		}
		s.answer(req.Reply)
	}
}

// bind moves the session, with nothing in flight, to the newest plan.
func (s *session) bind() {
	s.routes = s.worker.routes
	s.home = s.routes.byName[s.listener.Pool]
	if s.home != nil && s.home.table.Protocol != s.listener.Protocol {
		s.home = nil
	}
}

func (s *session) forward(req *protocol.Request) {
	switch {
	case s.home == nil:
		s.reject(req, protocol.ServerError, fmt.Sprintf("the routing table has no %s pool %q", s.listener.Protocol, s.listener.Pool))
	case s.worker.loop.Now() >= s.worker.serveUntil:
		s.reject(req, protocol.ServerError, "this proxy has lost contact with its fleet (etcd.on_detach is refuse)")
	case len(req.Keys) == 0:
		s.sendWhole(req, &s.home.servers[0])
	case len(req.Keys) == 1:
		s.sendWhole(req, s.routes.locate(s.home, req.Keys[0]))
	case req.Command.Split != protocol.NoSplit:
		s.sendSplit(req)
	default:
		server := s.routes.locate(s.home, req.Keys[0])
		for _, key := range req.Keys[1:] {
			if s.routes.locate(s.home, key) != server {
				s.reject(req, protocol.CrossServer, "Keys in request don't hash to the same slot")
				return
			}
		}
		s.sendWhole(req, server)
	}
}

func (s *session) sendWhole(req *protocol.Request, server *serverRoute) {
	r := s.begin(req, server.pool)
	r.pending = 1
	call := r.whole.prepare(r, req.Command, server)
	if req.Command.Shape != protocol.Single {
		for _, key := range req.Keys {
			call.Exchange.AddKey(key)
		}
	}
	server.backend.Send(call, req.Wire)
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
