package memcachecmd

import (
	"fmt"
	"net"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Session is what the handlers need of a client's connection.
type Session interface {
	command.PoolSession
	Peer() net.Addr
	// ItemLimits are those of the session's event loop.
	ItemLimits() *ItemLimits
	// SetAnonymous limits the session to a few KiB, or lifts that.
	SetAnonymous(on bool)
}

// Access is who a connection is, on a listener that has users.
type Access struct {
	session Session
	logins  *credentials.Throttle
	user    *config.User // nil until it has logged in
}

// NewAccess returns that of a connection which has yet to log in.
func NewAccess(session Session, logins *credentials.Throttle) *Access {
	session.SetAnonymous(true)
	return &Access{session: session, logins: logins}
}

// Intercepts reports whether Handle must see plain requests too. It may change during
// a slow command. A user with no restrictions costs nothing.
func (a *Access) Intercepts() bool { return a.Confined() || a.user.ReadOnly }

// Confined reports whether there are keys that the client may not read.
func (a *Access) Confined() bool { return a.user == nil || a.user.KeyPrefixes != nil }

// Handle serves logins, refuses what the user may not do, and leaves the rest to
// the package's Handle.
func (a *Access) Handle(req *protocol.Request) command.Outcome {
	s, special := a.session, req.Action == protocol.Special
	switch {
	case special && req.Command.Verb == verb.Mechanisms:
		return s.Answer(stage.Result{Reply: []byte(memcache.Mechanisms)})
	case special && req.Command.Verb == verb.Auth, a.user == nil && memcache.IsTextLogin(req):
		return s.Alone(req, a.logIn)
	}
	switch refusal := a.objection(req); {
	case refusal != "" && req.Quiet:
		return s.Answer(stage.Result{Failed: true})
	case refusal != "":
		return s.Answer(failure(refusal))
	case special:
		return Handle(s, req)
	}
	return command.Pass
}

func failure(reply string) stage.Result { return stage.Result{Reply: []byte(reply), Failed: true} }

// objection returns the reply to a request that the client may not make, or "".
func (a *Access) objection(req *protocol.Request) string {
	user := a.user
	switch {
	case memcache.NeedsNoLogin(req):
		return ""
	case user == nil:
		return memcache.Unauthenticated
	case req.Action == protocol.Answer, !a.Intercepts(): // the parser's own answer concerns no key
		return ""
	case !slices.Contains([]verb.ID{verb.None, verb.Meta, verb.Stats}, req.Command.Verb): // it may change any key
		return memcache.Denied("user " + user.Name + " may not run " + req.Command.Name)
	case user.ReadOnly && req.Command.Is(protocol.Write):
		return memcache.Denied("user " + user.Name + " is read_only")
	}
	for _, key := range req.Keys {
		if user.KeyPrefixes != nil && !protocol.HasAnyPrefix(key, user.KeyPrefixes...) {
			return memcache.Denied("a key is outside the key_prefixes of user " + user.Name)
		}
	}
	return ""
}

// logIn ends an earlier login even if it fails, as memcached does.
func (a *Access) logIn(t *command.Task, req *protocol.Request) stage.Result {
	s := a.session
	a.user = s.Listener().Authenticate(memcache.Credentials(req))
	s.SetAnonymous(a.user == nil)
	*req = protocol.Request{Quiet: req.Quiet} // or an anonymous client could make the proxy keep it meanwhile
	// This holds back the guesses in its pipeline too, and a half-close does not cut it short.
	t.Sleep(a.logins.Delay(fmt.Sprint(s.Peer()), a.user != nil, s.Routes().Env.Now()))
	if a.user == nil {
		return failure(memcache.WrongLogin)
	}
	return stage.Result{Reply: []byte(memcache.LoggedIn)}
}
