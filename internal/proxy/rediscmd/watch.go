package rediscmd

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const maxWatchedBytes = 16 << 20

// WATCH passes the stages as a write, which drops the copies of a hot key.
// Otherwise the client could read a copy that a write has yet to invalidate, and
// the server, having seen that write before the WATCH, would let EXEC undo it.
var watchAsWrite = &protocol.Command{Name: "watch", Traits: protocol.Write}

var errWatchLost = &pool.Error{Failure: pool.Unavailable, Message: "the keys watched so far have moved, or their server has disconnected"}

// watch is a client's watched keys, and the connection on which their one server watches them.
type watch struct {
	Session
	keys     [][]byte
	size     int
	backend  *pool.Backend
	at       routing.Place
	database int
	versions map[string]string // of the keys' namespaces

	failed   bool // a WATCH was refused, which a pipelining client has yet to learn
	moved    bool // the keys may have been written elsewhere
	busy     bool // a request is on its way to the backend
	released bool
	clean    bool // EXEC has ended the watch on the server
}

// Watching reports whether the client must read primaries. A replica may lack a
// write from before the WATCH, which EXEC would then undo.
func (c *Client) Watching() bool { return c.transaction.watch != nil }

func (c *Client) watch(t *command.Task, req *protocol.Request) stage.Result {
	if c.transaction.open {
		return command.Error("ERR WATCH inside MULTI is not allowed")
	}
	if c.transaction.watch == nil {
		c.transaction.watch = &watch{Session: c.Session, database: c.Database(), versions: map[string]string{}}
	}
	w := c.transaction.watch
	result := w.add(t, req)
	w.failed = w.failed || !command.Succeeded(result)
	return result
}

func (w *watch) add(t *command.Task, req *protocol.Request) stage.Result {
	if w.database != w.Database() {
		return command.Error("ERR " + watchedElsewhere)
	}
	routes, first := w.Routes(), req.Keys[0]
	if len(w.keys) > 0 {
		first = w.keys[0]
	}
	unit := routes.UnitOf(first)
	for _, key := range req.Keys {
		if routes.UnitOf(key) != unit {
			return command.Error("CROSSSLOT Watched keys must be on one server. Give them one {hash tag}")
		}
		w.size += len(key) + command.BookkeepingBytes
	}
	if w.size > maxWatchedBytes {
		return command.Error(fmt.Sprintf("ERR the watched keys are over this proxy's limit of %d MiB", maxWatchedBytes>>20))
	}
	if w.backend != nil && !w.intact() {
		return command.OK // EXEC will abort, as after any change
	}
	// Only a request with a prelude keeps the command that it is given.
	wire := slices.Concat(command.IdlePrelude(unit.Place), req.Wire)
	result := w.run(t, &protocol.Request{Action: protocol.Forward, Command: watchAsWrite, Keys: req.Keys, Wire: wire, Prelude: 1})
	w.keys = append(w.keys, req.Keys...)
	if w.check(); result.Err == stage.ErrInvalidated {
		return command.OK // EXEC will abort, as the connection is closed
	}
	return result
}

// exec runs the transaction, unless the watch has lapsed by the time it would be sent.
func (w *watch) exec(t *command.Task, req *protocol.Request) stage.Result {
	if w.backend != nil { // or the client has left
		result := w.run(t, req)
		w.clean = command.Succeeded(result)
		if lapsed := result.Err == errWatchLost || result.Err == stage.ErrInvalidated || result.Failed && w.moved; !lapsed {
			return result
		}
	}
	return command.NullArray(w)
}

// run sends a request through the stages and then on the watch's connection.
func (w *watch) run(t *command.Task, req *protocol.Request) stage.Result {
	client := w.Client()
	client.Private, client.Versions = w.connect, w.versions
	w.busy = true
	result := t.Await(func(done stage.Done) { w.Run(req, client, done) })
	w.busy = false
	if result.Err != nil && w.backend != nil {
		w.backend.Close()
	}
	if w.released {
		w.release()
	}
	return result
}

func (w *watch) connect(table *routing.Pool, index int) (_ *pool.Backend, err *pool.Error) {
	if w.backend != nil && len(w.keys) == 0 { // the first WATCH has been redirected
		w.Later(0, w.backend.Close)
		w.backend = nil
	}
	switch at := (routing.Place{Pool: table, Server: index}); {
	case w.backend == nil:
		w.at = at
		w.backend, err = w.Borrow(at, w.Client().RESP3)
	case !w.intact() || !command.SameStore(w.at, at):
		return nil, errWatchLost
	}
	return w.backend, err
}

// intact reports whether the server would know of every write to the keys.
func (w *watch) intact() bool {
	return !w.moved && !w.backend.Closed() && w.backend.Target().RESP3 == w.Client().RESP3
}

// check notes, for good, that a plan sends a watched key elsewhere.
func (w *watch) check() {
	if w.backend == nil {
		return
	}
	if at, stays := w.Routes().StillAt(w.at, w.keys); stays {
		w.at, w.backend.Timeout = at, at.Pool.Timeout
	} else {
		w.moved = true
	}
}

// release gives up the connection. During a request, it is left to run's end.
func (w *watch) release() {
	backend := w.backend
	if w.released = true; backend == nil || w.busy {
		return
	}
	w.backend = nil
	if w.clean || backend.Closed() {
		w.Return(backend)
		return
	}
	command.Send(backend, wireUnwatch, func(result stage.Result) {
		if !command.Succeeded(result) {
			backend.Close()
		}
		w.Return(backend)
	})
}
