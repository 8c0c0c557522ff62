package commands

import (
	"fmt"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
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
	keys    [][]byte
	size    int
	backend *pool.Backend
	at      place

	failed bool // a WATCH was refused, which a pipelining client has yet to learn
	moved  bool // the keys may have been written elsewhere
	busy   bool // a request is on its way to the backend
	clean  bool // EXEC has ended the watch on the server
}

// Watching reports whether the client must read primaries. A replica may lack a
// write from before the WATCH, which EXEC would then undo.
func (c *Client) Watching() bool { return c.transaction.watch != nil }

func (t *transaction) startWatching(c *Client, req *protocol.Request) {
	if t.watch == nil {
		t.watch = &watch{}
	}
	w, keys := t.watch, cloneWords(req.Keys)
	finish := func(result stage.Result) {
		w.failed = w.failed || !succeeded(result)
		c.finish(result)
	}
	if refusal := w.objection(c, keys); refusal != "" {
		finish(stage.Result{Reply: redcon.AppendError(nil, refusal), Failed: true})
		return
	}
	if w.backend != nil && !w.intact(c) {
		finish(stage.Result{Reply: replyOK}) // EXEC will abort, as after any change
		return
	}
	// Only a request with a prelude keeps the command that it is given. In a
	// Cluster, any other prelude would use up the ASKING of a redirect. The reply
	// is dropped, so a server may refuse it.
	prelude := c.Codec().Heartbeat()
	if c.Locate(keys[0]).Pool.IsCluster() {
		prelude = wireAsking
	}
	wire := slices.Concat(prelude, req.Wire)
	w.run(c, &protocol.Request{Action: protocol.Forward, Command: watchAsWrite, Keys: keys, Wire: wire, Prelude: 1}, func(result stage.Result) {
		w.keys = append(w.keys, keys...)
		w.check(c)
		finish(result)
	})
}

func (w *watch) objection(c *Client, keys [][]byte) string {
	first := keys[0]
	if len(w.keys) > 0 {
		first = w.keys[0]
	}
	for _, key := range keys {
		if c.unitOf(key) != c.unitOf(first) {
			return "CROSSSLOT Watched keys must be on one server. Give them one {hash tag}"
		}
		w.size += len(key) + bookkeepingBytes
	}
	if w.size > maxWatchedBytes {
		return fmt.Sprintf("ERR the watched keys are over this proxy's limit of %d MiB", maxWatchedBytes>>20)
	}
	return ""
}

// run sends a request through the stages and then on the watch's connection.
func (w *watch) run(c *Client, req *protocol.Request, done stage.Done) {
	client := c.Client()
	client.Private = func(table *routing.Pool, index int) (backend *pool.Backend, err *pool.Error) {
		if w.backend != nil && len(w.keys) == 0 { // a Cluster redirects the first WATCH
			c.Later(0, w.backend.Close)
			w.backend = nil
		}
		switch {
		case w.backend == nil:
			w.at = place{table, index}
			w.backend, err = c.Borrow(table, index, client.RESP3)
		case !w.intact(c) || !w.at.sameStore(place{table, index}):
			return nil, errWatchLost
		}
		return w.backend, err
	}
	w.busy = true
	c.Run(req, client, func(result stage.Result) {
		w.busy = false
		if result.Err != nil && w.backend != nil {
			w.backend.Close()
		}
		done(result)
		if c.transaction.watch != w {
			w.release(c)
		}
	})
}

// exec runs the transaction, unless the watch has lapsed by the time it would be sent.
func (w *watch) exec(c *Client, req *protocol.Request, done stage.Done) {
	if w.backend == nil { // the client has left
		done(stage.Result{Reply: abortedReply(c)})
		return
	}
	w.run(c, req, func(result stage.Result) {
		w.clean = succeeded(result)
		if result.Err == errWatchLost || result.Failed && w.moved {
			result = stage.Result{Reply: abortedReply(c)}
		}
		done(result)
	})
}

// intact reports whether the server would know of every write to the keys.
func (w *watch) intact(c *Client) bool {
	return !w.moved && !w.backend.Closed() && w.backend.Target().RESP3 == c.Client().RESP3
}

// check notes, for good, that a plan sends a watched key elsewhere.
func (w *watch) check(c *Client) {
	if w.backend == nil {
		return
	}
	if at, stays := c.stillAt(w.at, w.keys); stays {
		w.at, w.backend.Timeout = at, at.pool.Timeout
	} else {
		w.moved = true
	}
}

// release gives up the connection. During a request, it is left to run's end.
func (w *watch) release(c *Client) {
	backend := w.backend
	if backend == nil || w.busy {
		return
	}
	w.backend = nil
	if w.clean || backend.Closed() {
		c.Return(backend)
		return
	}
	runErrand(backend, wireUnwatch, func(result stage.Result) {
		if succeeded(result) {
			c.Return(backend)
		} else {
			backend.Close()
		}
	})
}
