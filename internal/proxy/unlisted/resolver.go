package unlisted

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
)

// A connection may ask in vain about missBurst names, and then one in each missCost.
// Its other made-up names are refused at once, so a pipeline of them does not crawl.
const (
	missBurst = 16
	missCost  = time.Second
)

// Session is what a Resolver needs of a client's connection.
type Session interface {
	command.Session
	// Catalogs are the event loop's.
	Catalogs() *Catalogs
	// Pause has the request that is being offered wait in the input until resume.
	Pause() (resume func())
}

// A Resolver serves one connection. The zero value is ready.
type Resolver struct {
	name  []byte
	asked string
	// answer is for the request that has waited, whatever the catalog had room for.
	answer *Answer
	// paidUntil is when the connection's misses will have been made up for.
	paidUntil time.Duration
}

// Serve turns an Unlisted request into one to forward, or a refusal, and gives it to next.
// The request waits in its place if the servers must be asked, so the order holds.
func (r *Resolver) Serve(s Session, req *protocol.Request, next func(*protocol.Request) command.Outcome) command.Outcome {
	answer, ready := r.resolve(s, req)
	if !ready {
		return command.Wait
	}
	if answer.Command == nil || !answer.Command.Classify(req) {
		if req.Unlisted = false; answer.Problem != "" {
			req.Reply = resp.AppendError(nil, resp.Value(req.Reply).Text()+"(the proxy could not look it up: "+answer.Problem+")")
		}
	}
	outcome := next(req)
	if outcome != command.Wait {
		r.answer = nil
	}
	return outcome
}

func (r *Resolver) resolve(s Session, req *protocol.Request) (_ Answer, ready bool) {
	var possible bool
	if r.name, possible = resp.AppendUnlistedName(r.name[:0], req); !possible {
		return Answer{}, true
	}
	if r.answer != nil && r.asked == string(r.name) {
		return *r.answer, true
	}
	routes := s.Routes()
	catalog, now := s.Catalogs().Of(routes.Home), routes.Env.Now()
	if answer, known := catalog.Recall(s, r.name); known {
		return answer, true
	}
	// A command that has lapsed from the catalog is no made-up name.
	if _, had := catalog.commands[string(r.name)]; !had && r.paidUntil-now >= missBurst*missCost {
		return Answer{Problem: "this connection has sent too many unknown commands; try again in a second"}, true
	}
	resume := s.Pause()
	r.asked, r.answer = string(r.name), nil
	catalog.Ask(s, r.asked, func(answer Answer) {
		if r.answer = &answer; answer.Command == nil {
			r.paidUntil = max(r.paidUntil, now) + missCost
		}
		resume()
	})
	return Answer{}, false
}
