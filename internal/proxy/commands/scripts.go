package commands

import (
	"bytes"
	"math/rand/v2"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// maxInlinedScript is the largest script that goes along with every EVALSHA, as
// an EVAL. That needs no retry, so it pipelines. A larger one is sent only when
// the server lacks it, and the client's next command on its keys waits to see.
const maxInlinedScript = 4 << 10

var noScript = []byte("NOSCRIPT")

type scripting struct{ stateless }

func (*scripting) handle(c *Client, req *protocol.Request) Outcome {
	if req.Action != protocol.Special {
		return Pass
	}
	switch req.Command.Name {
	case "eval", "eval_ro":
		c.learnScript(req.Args[1])
		return c.forwardScript(req, nil)
	case "evalsha", "evalsha_ro":
		return c.evalSHA(req)
	case "fcall", "fcall_ro":
		return c.forwardScript(req, c.callFunction)
	case "script|load":
		return c.alone(func() { c.loadScript(req) })
	case "script|exists":
		return c.alone(func() { c.findScripts(req) })
	case "script|flush", "function|flush":
		return c.flushScripts(req)
	case "function|restore":
		if len(req.Args) > 3 && bytes.HasPrefix(bytes.ToLower(req.Args[3]), []byte("flush")) {
			return c.flushScripts(req)
		}
		return c.alone(func() { c.changeFunctions(req) })
	case "function|load", "function|delete":
		return c.alone(func() { c.changeFunctions(req) })
	case "function|list", "function|dump":
		return c.alone(func() { c.describeFunctions(req) })
	}
	return Pass
}

// forwardScript is forward, but spreads the scripts that have no keys.
func (c *Client) forwardScript(req *protocol.Request, via Via) Outcome {
	switch {
	case len(req.Keys) > 0:
		return c.forward(req, via)
	case via == nil:
		return c.forward(req, c.viaAnyServer)
	}
	return c.forward(req, func(op *stage.Op, next stage.Handler, done stage.Done) {
		op.Owner = c.pickServer().index
		via(op, next, done)
	})
}

// viaAnyServer is the Via of a request with no keys.
func (c *Client) viaAnyServer(op *stage.Op, next stage.Handler, done stage.Done) {
	op.Owner = c.pickServer().index
	next.Handle(op, done)
}

// pickServer returns one of the listener's own pool, which is up if any is.
func (c *Client) pickServer() place {
	home := c.Home()
	start := rand.IntN(len(home.Servers))
	for step := range home.Servers {
		if at := (place{home, (start + step) % len(home.Servers)}); !c.outOfService(at) && c.Env().Server(at.pool, at.index).Available() {
			return at
		}
	}
	return place{home, start}
}

func (c *Client) evalSHA(req *protocol.Request) Outcome {
	known := c.knownScript(req.Args[1])
	if known == nil {
		return c.forwardScript(req, nil)
	}
	// A script that has the word at hand could run, and then answer NOSCRIPT itself.
	if len(known.body) <= maxInlinedScript || known.saysNoScript || bytes.Contains(req.Wire, noScript) {
		eval := *req
		eval.Wire = known.appendEval(nil, req.Command, req.Args)
		return c.forwardScript(&eval, nil)
	}
	env := c.Env()
	return c.forwardScript(req, func(op *stage.Op, next stage.Handler, done stage.Done) {
		next.Handle(op, func(result stage.Result) {
			if result.Failed && bytes.HasPrefix(result.Reply, []byte("-NOSCRIPT No matching script.")) {
				next.Handle(env.Derive(op, known.appendEval(nil, op.Command, op.Args)), done)
			} else {
				done(result)
			}
		})
	})
}

// loadScript succeeds without the servers that are down, since they get the
// script when they need it.
func (c *Client) loadScript(req *protocol.Request) {
	key, loaded := c.scriptKeyOf(req.Args[2]), newScript(req.Args[2])
	c.broadcast(c.places(), req.Wire, protocol.Single, func(results []stage.Result) {
		result := results[max(0, slices.IndexFunc(results, succeeded))]
		if succeeded(result) {
			c.shared.scripts.all().Set(key, loaded)
		} else if answered := slices.IndexFunc(results, func(r stage.Result) bool { return r.Err == nil }); answered >= 0 {
			result = results[answered]
		}
		c.finish(result)
	})
}

// findScripts says that a script exists if EVALSHA would find it on every server that is up.
func (c *Client) findScripts(req *protocol.Request) {
	digests := cloneWords(req.Args[2:])
	c.broadcast(c.places(), req.Wire, protocol.Single, func(results []stage.Result) {
		if !slices.ContainsFunc(results, succeeded) {
			c.finish(results[0])
			return
		}
		missing := make([]bool, len(digests))
		for _, result := range results {
			if succeeded(result) {
				for i, item := range itemsOf(result.Reply, len(digests)) {
					missing[i] = missing[i] || string(item) != ":1\r\n"
				}
			}
		}
		reply := redcon.AppendArray(nil, len(digests))
		for i, digest := range digests {
			if missing[i] && c.knownScript(digest) == nil {
				reply = redcon.AppendInt(reply, 0)
			} else {
				reply = redcon.AppendInt(reply, 1)
			}
		}
		c.finish(stage.Result{Reply: reply})
	})
}

func (c *Client) flushScripts(req *protocol.Request) Outcome {
	if !c.Listener().Allows(config.AllowFlush) {
		return c.refuse("ERR '" + req.Command.Name + "' would flush every server, which needs allow: [flush] on the listener")
	}
	if req.Command.Name != "script|flush" {
		return c.alone(func() { c.changeFunctions(req) })
	}
	return c.alone(func() {
		c.broadcast(c.places(), req.Wire, protocol.Single, func(results []stage.Result) {
			if slices.ContainsFunc(results, succeeded) {
				c.shared.scripts.forget(c.Home().Name)
			}
			c.finish(worstOf(results))
		})
	})
}
