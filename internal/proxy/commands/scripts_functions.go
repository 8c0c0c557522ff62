package commands

import (
	"bytes"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A function's name, unlike a script's digest, can come to mean other code or
// none, through any proxy. So the proxy remembers no library: a server that
// lacks one gets it from a server that has it.

const functionNotFound = "Function not found"

var (
	wireListFunctions = bulkArray("FUNCTION", "LIST")
	wireListCode      = bulkArray("FUNCTION", "LIST", "WITHCODE")
)

func callsFunction(command *protocol.Command) bool {
	return command.Name == "fcall" || command.Name == "fcall_ro"
}

// callFunction is FCALL's Via.
func (c *Client) callFunction(op *stage.Op, next stage.Handler, done stage.Done) {
	server := c.Env().Server(op.Pool, op.Owner)
	next.Handle(op, func(result stage.Result) {
		if !result.Failed || string(result.Reply) != "-ERR "+functionNotFound+"\r\n" {
			done(result)
			return
		}
		result.Reply = bytes.Clone(result.Reply)
		c.copyLibrary(server, string(op.Args[1]), func(code string, wasMissing bool) {
			// Another client may have loaded it first. Or else the function did run
			// and gave that answer itself, if it has the words at hand.
			mayHaveRun := strings.Contains(code, functionNotFound) || bytes.Contains(op.Wire, []byte(functionNotFound))
			if wasMissing || code != "" && !mayHaveRun {
				next.Handle(op, done)
			} else {
				done(result)
			}
		})
	})
}

// copyLibrary gives a server the library that has a function. code is empty if no server has one.
func (c *Client) copyLibrary(to stage.Server, function string, done func(code string, wasMissing bool)) {
	c.broadcast(c.places(), wireListCode, protocol.Single, func(results []stage.Result) {
		for _, result := range results {
			if code, found := findFunction(result.Reply, function); found {
				to.Send(c.Client(), bulkArray("FUNCTION", "LOAD", code), protocol.Single, func(loaded stage.Result) { done(code, succeeded(loaded)) })
				return
			}
		}
		done("", false)
	})
}

// provideFunctions sees to it that a server has the functions of a transaction,
// which cannot be retried.
func (c *Client) provideFunctions(at place, functions []string, done func()) {
	if len(functions) == 0 {
		done()
		return
	}
	slices.Sort(functions)
	functions = slices.Compact(functions)
	env := c.Env()
	server := env.Server(at.pool, at.index)
	server.Send(c.Client(), wireListFunctions, protocol.Single, func(result stage.Result) {
		missing := slices.DeleteFunc(functions, func(function string) bool {
			_, found := findFunction(result.Reply, function)
			return found || !succeeded(result)
		})
		var next func(string, bool)
		next = func(string, bool) {
			if len(missing) == 0 {
				done()
				return
			}
			function := missing[0]
			missing = missing[1:]
			c.copyLibrary(server, function, next)
		}
		next("", false)
	})
}

// findFunction searches a reply to FUNCTION LIST.
func findFunction(list []byte, name string) (code string, found bool) {
	for _, library := range elementsOf(list) {
		for _, function := range elementsOf(fieldOf(library, "functions")) {
			if strings.EqualFold(string(scalarOf(fieldOf(function, "name"))), name) {
				return string(scalarOf(fieldOf(library, "library_code"))), true
			}
		}
	}
	return "", false
}

// changeFunctions fails if any server may have missed the change, for that one
// would go on with the old code. It is no failure that some had nothing to delete.
func (c *Client) changeFunctions(req *protocol.Request) {
	// A library belongs to the whole server, which refuses to load it twice.
	c.broadcast(distinct(c.places(), place.address), req.Wire, protocol.Single, func(results []stage.Result) {
		at := slices.IndexFunc(results, func(r stage.Result) bool {
			return !succeeded(r) && string(r.Reply) != "-ERR Library not found\r\n"
		})
		if at < 0 {
			at = max(0, slices.IndexFunc(results, succeeded))
		}
		c.finish(results[at])
	})
}

// describeFunctions answers from the server with the most to say, since a new
// one has only the libraries that were called on it.
func (c *Client) describeFunctions(req *protocol.Request) {
	op := &stage.Op{Command: req.Command, Wire: bytes.Clone(req.Wire), Client: c.Client()}
	var fullest stage.Result
	steps := newCountdown(func() { c.finish(fullest) })
	for _, at := range c.places() {
		steps.add()
		c.Env().Server(at.pool, at.index).Forward(op, func(result stage.Result) {
			if !succeeded(fullest) || fullest.Reply == nil || succeeded(result) && len(result.Reply) > len(fullest.Reply) {
				fullest = *retained(result)
			}
			steps.end()
		})
	}
	steps.end()
}
