package rediscmd

import (
	"bytes"
	"crypto/sha1"
	"encoding/hex"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/maypok86/otter/v2"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// maxInlinedScript is the largest script that goes along with every EVALSHA, as
// an EVAL. That needs no retry, so it pipelines. A larger one is sent only when
// the server lacks it, and the client's next command on its keys waits to see.
const maxInlinedScript = 4 << 10

var noScript = []byte("NOSCRIPT")

func (c *Client) eval(req *protocol.Request) command.Outcome {
	c.learnScript(req.Args[1])
	return c.forwardAnywhere(req, nil)
}

func (c *Client) evalSHA(req *protocol.Request) command.Outcome {
	known := c.knownScript(req.Args[1])
	if known == nil {
		return c.forwardAnywhere(req, nil)
	}
	// A script that has the word at hand could run, and then answer NOSCRIPT itself.
	if len(known.body) <= maxInlinedScript || known.saysNoScript || bytes.Contains(req.Wire, noScript) {
		eval := *req
		eval.Wire = known.appendEval(nil, req.Command, req.Args)
		return c.forwardAnywhere(&eval, nil)
	}
	env := c.Routes().Env
	return c.forwardAnywhere(req, func(op *stage.Op, next stage.Handler, done stage.Done) {
		next.Handle(op, func(result stage.Result) {
			if result.Failed && bytes.HasPrefix(result.Reply, []byte("-NOSCRIPT No matching script.")) {
				next.Handle(env.Derive(op, known.appendEval(nil, op.Command, op.Args)), done)
			} else {
				done(result)
			}
		})
	})
}

// forwardAnywhere spreads the scripts and transactions that have no keys.
func (c *Client) forwardAnywhere(req *protocol.Request, via command.Via) command.Outcome {
	if len(req.Keys) > 0 {
		return c.ForwardTracked(req, via)
	}
	return c.Forward(req, func(op *stage.Op, next stage.Handler, done stage.Done) {
		op.Owner = pickServer(c.Routes())
		via.Handle(op, next, done)
	})
}

// pickServer returns one of the listener's own pool, which is up if any is.
func pickServer(routes command.Routes) (index int) {
	servers := len(routes.Home.Servers)
	start := rand.IntN(servers)
	for step := range servers {
		if at := (routing.Place{Pool: routes.Home, Server: (start + step) % servers}); !routes.OutOfService(at) && routes.Server(at).Available() {
			return at.Server
		}
	}
	return start
}

// loadScript succeeds without the servers that are down, since they get the
// script when they need it.
func (c *Client) loadScript(t *command.Task, req *protocol.Request) stage.Result {
	key := c.scriptKeyOf(req.Args[2])
	results := t.AskAll(c.Routes().Places(), req.Wire)
	if loaded := slices.IndexFunc(results, command.Succeeded); loaded >= 0 {
		c.shared.scripts.all().Set(key, newScript(req.Args[2]))
		return results[loaded]
	}
	return results[max(0, slices.IndexFunc(results, func(r stage.Result) bool { return r.Err == nil }))]
}

// findScripts says that a script exists if EVALSHA would find it on every server that is up.
func (c *Client) findScripts(t *command.Task, req *protocol.Request) stage.Result {
	digests, results := req.Args[2:], t.AskAll(c.Routes().Places(), req.Wire)
	if !slices.ContainsFunc(results, command.Succeeded) {
		return results[0]
	}
	missing := make([]bool, len(digests))
	for _, result := range results {
		if command.Succeeded(result) {
			for i, item := range itemsOf(result.Reply, len(digests)) {
				missing[i] = missing[i] || item.Int() != 1
			}
		}
	}
	reply := resp.AppendArray(nil, len(digests))
	for i, digest := range digests {
		if missing[i] && c.knownScript(digest) == nil {
			reply = resp.AppendInt(reply, 0)
		} else {
			reply = resp.AppendInt(reply, 1)
		}
	}
	return command.Reply(reply)
}

func (c *Client) flushScripts(t *command.Task, req *protocol.Request) stage.Result {
	if !c.Listener().Allows(config.AllowFlush) {
		return flushRefused(req)
	}
	results := t.AskAll(c.Routes().Places(), req.Wire)
	if slices.ContainsFunc(results, command.Succeeded) {
		c.shared.scripts.forget(c.Routes().Home.Declared())
	}
	return command.Worst(results)
}

func flushRefused(req *protocol.Request) stage.Result {
	return command.Error("ERR '" + req.Command.Name + "' would flush every server, which needs allow: [flush] on the listener")
}

const (
	maxScriptCacheBytes = 64 << 20
	scriptEntryBytes    = 256
	// Servers keep what SCRIPT LOAD gives them for ever, so an application that
	// makes up a new script for each call must not have them all passed on.
	maxSpreadScripts = 1000
)

// scriptCache holds the Lua scripts that clients have sent, for servers that lack them.
type scriptCache struct {
	once    sync.Once
	scripts *otter.Cache[scriptKey, *script]
	spread  atomic.Int64
}

type scriptKey struct {
	pool   string
	digest [sha1.Size]byte
}

type script struct {
	body         []byte
	saysNoScript bool
	outline      func() resp.Outline
}

func newScript(body []byte) *script {
	s := &script{body: bytes.Clone(body), saysNoScript: bytes.Contains(body, noScript)}
	s.outline = sync.OnceValue(func() resp.Outline { return resp.OutlineOf(s.body) })
	return s
}

func (s *scriptCache) all() *otter.Cache[scriptKey, *script] {
	s.once.Do(func() {
		s.scripts = otter.Must(&otter.Options[scriptKey, *script]{
			MaximumWeight: maxScriptCacheBytes,
			Weigher:       func(_ scriptKey, s *script) uint32 { return uint32(len(s.body) + scriptEntryBytes) },
		})
	})
	return s.scripts
}

func (s *scriptCache) forget(pool string) {
	for key := range s.all().Keys() {
		if key.pool == pool {
			s.all().Invalidate(key)
		}
	}
}

func (c *Client) scriptKeyOf(body []byte) scriptKey {
	return scriptKey{c.Routes().Home.Declared(), sha1.Sum(body)}
}

// knownScript returns the script with a digest in hexadecimal, or nil.
func (c *Client) knownScript(digest []byte) *script {
	key := scriptKey{pool: c.Routes().Home.Declared()}
	if len(digest) != hex.EncodedLen(sha1.Size) {
		return nil
	}
	if _, err := hex.Decode(key.digest[:], digest); err != nil {
		return nil
	}
	known, _ := c.shared.scripts.all().GetIfPresent(key)
	return known
}

// learnScript remembers an EVAL's script. A new one also goes to every server,
// where the other proxies' clients will find it.
func (c *Client) learnScript(body []byte) {
	cache, key := &c.shared.scripts, c.scriptKeyOf(body)
	if _, known := cache.all().GetIfPresent(key); known {
		return
	}
	cache.all().Set(key, newScript(body))
	if cache.spread.Add(1) > maxSpreadScripts {
		return
	}
	routes, wire := c.Routes(), command.Array("SCRIPT", "LOAD", string(body))
	for _, at := range routes.Places() {
		routes.Server(at).Send(c.Client(), wire, protocol.Single, func(result stage.Result) {
			if bytes.HasPrefix(result.Reply, []byte("-ERR Error compiling")) {
				cache.all().Invalidate(key)
			}
		})
	}
}

// appendEval appends the EVAL that does what an EVALSHA asks.
func (s *script) appendEval(wire []byte, evalSHA *protocol.Command, args [][]byte) []byte {
	name := "EVAL"
	if !evalSHA.Is(protocol.Write) {
		name = "EVAL_RO"
	}
	const framing = 16
	size := len(s.body)
	for _, arg := range args {
		size += len(arg) + framing
	}
	wire = resp.AppendArray(slices.Grow(wire, size), len(args))
	wire = resp.AppendBulk(resp.AppendBulk(wire, name), s.body)
	return resp.AppendBulk(wire, args[2:]...)
}
