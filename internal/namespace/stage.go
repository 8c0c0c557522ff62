package namespace

import (
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// renamer is the stage: one pool's namespaces under one plan.
type renamer struct {
	*poolState // nil if the pool has no namespace yet

	env     stage.Env
	pool    *routing.Pool
	next    stage.Handler
	dialect store.Dialect
	syntax  syntax
	held    []routing.Pattern

	renewed *renewals
	pending map[lookupID]*lookup // at most one for each key in flight

	// For screening:
	access stage.Access
	name   []byte
}

// A syntax is what differs between the protocols.
type syntax interface {
	// commands returns those of an op, which are several in a transaction.
	commands(op *stage.Op) []*protocol.Request
	// deletesOutright reports whether a protocol.Delete does that, and only that.
	deletesOutright(command *protocol.Request) bool
	// rename returns r's op with stored names, or nil if it cannot. restore turns the
	// reply to that into the client's.
	rename(r *request) (renamed *stage.Op, restore func(stage.Result) stage.Result)
}

// Screen implements stage.Stage. A request waits here for whatever would hold one of the
// keys that it leads to, since it must not wait once it is in flight.
func (s *renamer) Screen(access *stage.Access) stage.Verdict {
	key := access.Key
	if protocol.IsVersioned(key) { // this stage is asking the others
		return stage.Pass
	}
	for _, pattern := range s.held {
		if pattern.Match(key) > 0 {
			return stage.Hold
		}
	}
	name, _ := s.pool.Namespaces.Of(key)
	if name == nil {
		return stage.Pass
	}
	s.name = s.pool.AppendVersionKey(s.name[:0], name)
	verdict := max(stage.Claim, s.screenStored(access.Home, access.Command, s.name))
	if s.pool.Shortens(key) { // and so moves it
		verdict = max(verdict, s.screenStored(access.Home, access.Command, s.pool.PlacedAs(key)))
	}
	return verdict
}

func (s *renamer) screenStored(home *routing.Pool, command *protocol.Command, stored []byte) stage.Verdict {
	s.access = stage.Access{Route: stage.Route{Home: home, Pool: s.pool, Owner: s.pool.Place(stored)}, Command: command, Key: stored}
	return s.env.Screen(&s.access)
}

// A request is an op that has keys in namespaces.
type request struct {
	*renamer
	op       *stage.Op
	done     stage.Done
	commands []*protocol.Request

	// versions has the namespaces whose keys it uses, and deleted those that it invalidates.
	versions map[string]string
	deleted  map[string]bool
	missing  int
	failure  *stage.Result // the first
}

// Handle implements stage.Handler.
func (s *renamer) Handle(op *stage.Op, done stage.Done) {
	switch {
	case len(op.Keys) == 1 && protocol.HoldsVersion(op.Keys[0]): // for a listing or a flush
		own := *op
		own.Command = plain(op.Command)
		s.next.Handle(&own, done)
		return
	case !slices.ContainsFunc(op.Keys, s.isRenamed):
		s.next.Handle(op, done)
		return
	}
	r := &request{renamer: s, op: op, done: done, commands: s.syntax.commands(op), versions: map[string]string{}}
	if why := r.survey(); why != "" {
		r.refuse(why)
		return
	}
	for name := range op.Client.Versions {
		r.versions[name] = ""
	}
	r.missing = len(r.versions) + 1 // a stage may answer at once
	for name := range r.versions {
		s.lookUp(op, name, func(version string, failure *stage.Result) {
			if r.versions[name] = version; r.failure == nil {
				r.failure = failure
			}
			r.proceed()
		})
	}
	r.proceed()
}

func (s *renamer) isRenamed(key []byte) bool {
	name, _ := s.pool.Namespaces.Of(key)
	return name != nil && !protocol.IsVersioned(key)
}

// invalidates reports whether a command deletes the namespace by one of its keys.
func invalidates(command *protocol.Request, key, name []byte) bool {
	return len(key) == len(name) && command.Command.Is(protocol.Delete)
}

// survey notes what the request does to each namespace, or says why it cannot run.
func (r *request) survey() (refusal string) {
	for _, command := range r.commands {
		if command.Command == nil && slices.ContainsFunc(command.Args, r.isRenamed) {
			return "a command that is not in the proxy's table cannot use a key in a namespace inside MULTI"
		}
		var deletes []string
		for _, key := range command.Keys {
			switch name, _ := r.pool.Namespaces.Of(key); {
			case name == nil:
			case len(key) == len(name) && command.Command.Is(protocol.Script):
				return "a script cannot take a namespace's own key, since deleting it there would invalidate nothing"
			case invalidates(command, key, name) && !r.syntax.deletesOutright(command):
				return "a namespace's own key takes only a plain delete, which invalidates the namespace"
			case invalidates(command, key, name):
				deletes = append(deletes, string(name))
			case r.deleted[string(name)]:
				return "a transaction cannot use a key after it has deleted the key's namespace"
			default:
				r.versions[string(name)] = ""
			}
		}
		for _, name := range deletes {
			if r.deleted == nil {
				r.deleted = map[string]bool{}
			}
			r.deleted[name] = true
		}
	}
	return ""
}

func (r *request) refuse(why string) {
	r.refusals++
	r.done(stage.Result{Reply: r.dialect.AppendError(nil, protocol.ClientError, why), Failed: true})
}

// storedName gives a key of one of the request's commands its name on the server.
func (r *request) storedName(command *protocol.Request, key []byte) []byte {
	switch name, _ := r.pool.Namespaces.Of(key); {
	case name == nil:
		return key
	case invalidates(command, key, name):
		return r.pool.AppendVersionKey(nil, name)
	default:
		return r.pool.AppendStoredName(make([]byte, 0, len(key)+protocol.VersionSuffixSize), key, r.versions[string(name)])
	}
}

// proceed sends the request once it has its versions.
func (r *request) proceed() {
	if r.missing--; r.missing > 0 {
		return
	}
	if r.failure != nil {
		r.done(*r.failure)
		return
	}
	if watched := r.op.Client.Versions; watched != nil {
		for name, version := range watched {
			if r.versions[name] != version {
				r.done(stage.Result{Err: stage.ErrInvalidated})
				return
			}
		}
		maps.Copy(watched, r.versions)
	}
	renamed, restore := r.syntax.rename(r)
	if renamed == nil || len(renamed.Keys) == 0 {
		r.refuse("this command's keys cannot be renamed for their namespace, as when one of them is empty")
		return
	}
	renamed.Command, renamed.Owner = r.op.Command, r.pool.Place(renamed.Keys[0])
	r.invalidations += uint64(len(r.deleted))
	done := func(result stage.Result) { r.done(restore(result)) }
	for _, key := range renamed.Keys {
		if protocol.IsVersioned(key) {
			done = r.env.Sample(renamed, key, done)
		}
	}
	r.next.Handle(renamed, done)
}
