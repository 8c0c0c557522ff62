package proxy

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/commands"
)

// A refusal is why a request is not sent.
type refusal struct {
	kind    protocol.ErrorKind
	message string
}

var (
	noPool      = refusal{protocol.ServerError, "the routing table has no pool for this listener"}
	detached    = refusal{protocol.ServerError, commands.DetachedMessage}
	reservedKey = refusal{protocol.ClientError, "keys that start with " + protocol.ReservedPrefix + " are reserved for the proxy"}
	crossServer = refusal{protocol.CrossServer, "Keys in request don't hash to the same slot"}
	heldTooLong = refusal{protocol.ServerError, "timed out waiting for the key to change servers; the request was not sent"}
	unhandled   = refusal{protocol.ClientError, "this proxy does not support that command here"}
)

// dispatch starts one request, or reports false if it must be offered again.
func (s *session) dispatch(req *protocol.Request) bool {
	if s.routes != s.worker.routes {
		s.bind()
	}
	if s.intercepted || req.Action == protocol.Special {
		if s.homeless && req.Action != protocol.Close {
			s.reject(req, &noPool)
			return true
		}
		if outcome := s.offer(req); outcome != commands.Pass {
			return outcome == commands.Done
		}
	}
	switch req.Action {
	case protocol.Forward:
		return s.route(req)
	case protocol.Special:
		s.reject(req, &unhandled)
	default:
		s.answerLocally(req)
	}
	return true
}

// route forwards a request unless it is refused, or must be offered again.
func (s *session) route(req *protocol.Request) bool {
	switch refusal := s.objection(req); {
	case refusal == &detached && s.awaitVouching():
		return false
	case refusal != nil:
		s.reject(req, refusal)
	case s.routes.staged || s.via != nil || s.guards > 0:
		return s.forwardStaged(req)
	default:
		s.forward(req, nil)
	}
	return true
}

func (s *session) objection(req *protocol.Request) *refusal {
	switch {
	case s.homeless:
		return &noPool
	case s.worker.refusing():
		return &detached
	case slices.ContainsFunc(req.Keys, protocol.IsReserved):
		return &reservedKey
	}
	return nil
}

func (s *session) answerLocally(req *protocol.Request) {
	if req.Action == protocol.Close {
		s.ending = true
		if req.Cause != "" {
			s.logClose(closedBadInput, req.Cause)
		}
	}
	// An empty request, or the tail of a refused one, is not one more.
	if !s.homeless && (req.Command != nil || req.Rejected) {
		s.home.stats.countLocal(req.Rejected)
	}
	s.answer(req.Reply)
}

// bind moves the session, with nothing in flight, to the newest plan.
func (s *session) bind() {
	s.routes = s.worker.routes
	home := s.routes.poolFor(s.listener)
	if s.homeless = home == nil; !s.homeless {
		s.home = home
	}
}

// forward sends a request to its servers. claimed, unless nil, marks the keys
// that go through stages.
func (s *session) forward(req *protocol.Request, claimed []bool) {
	if len(req.Keys) > 1 && req.Command.Split != protocol.NoSplit {
		s.sendSplit(req, claimed)
		s.mirror(req)
		return
	}
	server := s.sharedServer(req)
	if server == nil {
		s.reject(req, &crossServer)
		return
	}
	r := s.begin(req, server.pool)
	r.pending = 1
	r.whole.prepare(r, server, req.Keys)
	r.whole.call.Prelude = req.Prelude
	r.whole.claimed = claimed != nil
	if req.Command.Shape == protocol.Meta {
		r.whole.rememberMiss(req)
	}
	for _, key := range req.Keys {
		r.whole.sample(key, 0)
		r.whole.remember(key)
		if claimed != nil || server.mayTryAgain(len(req.Keys)) {
			r.guard(key)
		}
	}
	r.whole.send(req, req.Wire)
	s.mirror(req)
}

// sharedServer returns the server of all the request's keys, or nil.
func (s *session) sharedServer(req *protocol.Request) *serverRoute {
	if len(req.Keys) == 0 {
		return &s.home.servers[0]
	}
	server := s.routes.locate(s.home, req.Keys[0])
	for _, key := range req.Keys[1:] {
		if s.routes.locate(s.home, key) != server {
			return nil
		}
	}
	return server
}

// reject refuses a request that was never sent.
func (s *session) reject(req *protocol.Request, why *refusal) {
	if !s.homeless {
		s.home.stats.countLocal(true)
	}
	if !req.Quiet {
		s.answer(s.errorReply(why.kind, why.message))
	}
}

// errorReply is valid until the worker's scratch space is next used.
func (s *session) errorReply(kind protocol.ErrorKind, message string) []byte {
	s.worker.scratch = s.codec.AppendError(s.worker.scratch[:0], kind, message)
	return s.worker.scratch
}

// answer queues a reply of the proxy's own behind those asked for earlier.
func (s *session) answer(reply []byte) {
	if s.dropped {
		return
	}
	if s.head == nil || len(reply) == 0 {
		s.conn.Out.Append(reply)
		return
	}
	r := s.enqueue()
	r.finished = true
	r.keep(reply)
}
