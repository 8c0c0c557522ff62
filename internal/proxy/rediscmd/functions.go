package rediscmd

import (
	"bytes"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A function's name, unlike a script's digest, can come to mean other code or
// none, through any proxy. So the proxy remembers no library: a server that
// lacks one gets it from a server that has it.

const functionNotFound = "Function not found"

var (
	wireListFunctions = command.Array("FUNCTION", "LIST")
	wireListCode      = command.Array("FUNCTION", "LIST", "WITHCODE")
)

func (c *Client) fcall(req *protocol.Request) command.Outcome {
	return c.forwardAnywhere(req, c.callFunction)
}

func (c *Client) callFunction(op *stage.Op, next stage.Handler, done stage.Done) {
	server := c.Routes().Env.Server(op.Pool, op.Owner)
	next.Handle(op, func(result stage.Result) {
		if !result.Failed || string(result.Reply) != "-ERR "+functionNotFound+"\r\n" {
			done(result)
			return
		}
		c.Go(func(t *command.Task) {
			code, wasMissing := c.copyLibrary(t, server, string(op.Args[1]))
			// Another client may have loaded it first. Or else the function did run
			// and gave that answer itself, if it has the words at hand.
			mayHaveRun := strings.Contains(code, functionNotFound) || bytes.Contains(op.Wire, []byte(functionNotFound))
			if wasMissing || code != "" && !mayHaveRun {
				next.Handle(op, done)
			} else {
				done(command.Error("ERR " + functionNotFound))
			}
		})
	})
}

// copyLibrary gives a server the library that has a function. code is empty if no server has one.
func (c *Client) copyLibrary(t *command.Task, to stage.Server, function string) (code string, wasMissing bool) {
	for _, result := range t.AskAll(c.Routes().Places(), wireListCode) {
		if code, found := findFunction(result.Reply, function); found {
			return code, command.Succeeded(t.Ask(to, command.Array("FUNCTION", "LOAD", code)))
		}
	}
	return "", false
}

// provideFunctions sees to it that servers have the functions of their shares of a
// transaction, which cannot be retried.
func (c *Client) provideFunctions(t *command.Task, shares []*share) {
	var servers []routing.Place
	called := map[routing.Place]map[string]bool{}
	for _, s := range shares {
		for _, p := range s.pieces {
			if !p.callsFunction() {
				continue
			}
			if called[s.at] == nil {
				servers, called[s.at] = append(servers, s.at), map[string]bool{}
			}
			called[s.at][p.function] = true
		}
	}
	for i, list := range t.AskAll(servers, wireListFunctions) {
		for function := range called[servers[i]] {
			if _, found := findFunction(list.Reply, function); !found && command.Succeeded(list) {
				c.copyLibrary(t, c.Routes().Server(servers[i]), function)
			}
		}
	}
}

// findFunction searches a reply to FUNCTION LIST.
func findFunction(list resp.Value, name string) (code string, found bool) {
	for _, library := range list.Items() {
		for _, function := range library.Field("functions").Items() {
			if strings.EqualFold(function.Field("name").Text(), name) {
				return library.Field("library_code").Text(), true
			}
		}
	}
	return "", false
}

// changeFunctions fails if any server may have missed the change, for that one
// would go on with the old code. It is no failure that some had nothing to delete.
func (c *Client) changeFunctions(t *command.Task, req *protocol.Request) stage.Result {
	// A library belongs to the whole server, which refuses to load it twice.
	servers := command.Distinct(c.Routes().Places(), routing.Place.Address)
	results := t.AskAll(servers, req.Wire)
	c.forgiveRepeats(t, req, servers, results)
	for _, result := range results {
		if !command.Succeeded(result) && !lacksLibrary(result) {
			return result
		}
	}
	return results[max(0, slices.IndexFunc(results, command.Succeeded))]
}

func lacksLibrary(r stage.Result) bool { return string(r.Reply) == "-ERR Library not found\r\n" }

func (c *Client) restoreFunctions(t *command.Task, req *protocol.Request) stage.Result {
	if len(req.Args) > 3 && bytes.HasPrefix(bytes.ToLower(req.Args[3]), []byte("flush")) {
		return c.flushFunctions(t, req)
	}
	return c.changeFunctions(t, req)
}

func (c *Client) flushFunctions(t *command.Task, req *protocol.Request) stage.Result {
	if !c.Listener().Allows(config.AllowFlush) {
		return flushRefused(req)
	}
	return c.changeFunctions(t, req)
}

// describeFunctions answers from the server with the most to say, since a new
// one has only the libraries that were called on it.
func (c *Client) describeFunctions(t *command.Task, req *protocol.Request) (fullest stage.Result) {
	routes, op := c.Routes(), &stage.Op{Command: req.Command, Wire: req.Wire, Client: c.Client()}
	servers := routes.Places()
	for i, result := range t.All(len(servers), func(i int, done stage.Done) { routes.Server(servers[i]).Forward(op, done) }) {
		if i == 0 || !command.Succeeded(fullest) || command.Succeeded(result) && len(result.Reply) > len(fullest.Reply) {
			fullest = result
		}
	}
	return fullest
}
