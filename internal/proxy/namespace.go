package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// What the request path does for keys that a stage stores under other names.

var versionedKey = refusal{protocol.ClientError, "keys that end with " + protocol.VersionMark + " and 16 more bytes are reserved for the proxy"}

// Screen implements stage.Env.
func (r *routes) Screen(access *stage.Access) (verdict stage.Verdict) {
	for _, st := range r.bound[access.Pool].stages {
		verdict = max(verdict, st.Screen(access))
	}
	return verdict
}

// Sample implements stage.Env.
func (r *routes) Sample(op *stage.Op, key []byte, done stage.Done) stage.Done {
	bound := r.bound[op.Pool]
	if bound.stats.untilSample--; bound.stats.untilSample >= 0 || bound.sampler == nil {
		return done
	}
	write := op.Command.Is(protocol.Write)
	ticket, skip := bound.sampler.Sample(r.Now(), key, write)
	if bound.stats.untilSample = skip; write {
		return done
	}
	return func(result stage.Result) {
		bound.sampler.Weigh(ticket, len(result.Reply)/len(op.Keys))
		done(result)
	}
}

// renames reports whether the servers never see the key, so that sampling it would only mislead.
func (p *part) renames(key []byte) bool {
	table := p.server.pool.table
	name, _ := table.Namespaces.Of(key)
	return name != nil || len(table.Unprefixed(key)) < len(key)
}

// guardNamespace keeps a request in order with the deletes of its key's namespace, as
// if it also read the namespace's own key.
func (r *request) guardNamespace(key []byte) {
	s := r.session
	if name := s.home.table.NamespaceOf(key); name != nil && len(name) < len(key) {
		id := s.guardKey(name)
		r.guarded = append(r.guarded, id.hash)
		if s.guards++; r.command.Is(protocol.Write) {
			r.enter(id, false)
		}
	}
}

// namespaceWritten reports whether the session may be deleting a key's namespace.
func (s *session) namespaceWritten(key []byte) bool {
	name := s.home.table.NamespaceOf(key)
	return name != nil && s.worker.guards[s.guardKey(name)].written
}
