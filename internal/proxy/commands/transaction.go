package commands

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	maxTransactionBytes = 128 << 20
	// Each command and key also counts this much, for the memory that lists it.
	// That bounds a transaction at about a million commands.
	bookkeepingBytes = 48
)

var (
	replyQueued = redcon.AppendString(nil, "QUEUED")
	wireMulti   = bulkArray("MULTI")
	wireExec    = bulkArray("EXEC")
	wireUnwatch = bulkArray("UNWATCH")
	wireAsking  = bulkArray("ASKING")
)

// transaction collects the commands between MULTI and EXEC. No server hears of
// them before EXEC, so a client can never leave a shared connection inside MULTI.
type transaction struct {
	stateless
	begun, spoiled bool
	queue          []queuedCommand
	size           int
	watch          *watch // nil unless keys are watched
}

// A queuedCommand owns its bytes.
type queuedCommand struct {
	command *protocol.Command
	wire    []byte
	keys    [][]byte
	// function is the one that an FCALL names.
	function string
}

// open reports whether the client is between MULTI and EXEC.
func (t *transaction) open() bool { return t.begun }

// spoil makes an open transaction's EXEC abort, as a refused command must.
func (t *transaction) spoil() { t.spoiled, t.queue = t.begun, nil }

func (t *transaction) intercepts() bool { return t.begun }

func (t *transaction) footprint() (size int) {
	if t.queue != nil {
		size = t.size
	}
	if t.watch != nil {
		size += min(t.watch.size, maxWatchedBytes)
	}
	return size
}

func (t *transaction) reset(c *Client) {
	if t.watch != nil {
		t.watch.release(c)
	}
	*t = transaction{}
}

func (t *transaction) replan(c *Client) {
	if t.watch != nil {
		t.watch.check(c)
	}
}

func (t *transaction) handle(c *Client, req *protocol.Request) Outcome {
	if req.Rejected {
		return t.noteRejection(c, req)
	}
	if req.Command == nil || req.Action == protocol.Close {
		return Pass
	}
	switch name := req.Command.Name; {
	case name == "multi" && t.begun:
		return c.refuse("ERR MULTI calls can not be nested")
	case name == "multi":
		t.begun = true
		return c.ok()
	case name == "exec" && t.begun:
		return t.exec(c)
	case name == "exec":
		return c.refuse("ERR EXEC without MULTI")
	case name == "discard" && !t.begun:
		return c.refuse("ERR DISCARD without MULTI")
	case name == "discard", name == "unwatch" && !t.begun:
		t.reset(c)
		return c.ok()
	case name == "watch" && t.begun:
		return c.refuse("ERR WATCH inside MULTI is not allowed")
	case name == "watch":
		return c.alone(func() { t.startWatching(c, req) })
	case t.begun && name != "reset":
		return t.enqueue(c, req)
	}
	return Pass
}

func (t *transaction) noteRejection(c *Client, req *protocol.Request) Outcome {
	if req.Command != nil && req.Command.Name == "exec" {
		t.reset(c)
		return c.refuse("EXECABORT Transaction discarded because of: wrong number of arguments for 'exec' command")
	}
	t.spoil()
	return Pass
}

func (t *transaction) enqueue(c *Client, req *protocol.Request) Outcome {
	wire := wireInTransaction(c, req)
	t.size += len(wire) + bookkeepingBytes
	for _, key := range req.Keys {
		t.size += len(key) + bookkeepingBytes
	}
	refusal := ""
	switch {
	case wire == nil:
		refusal = "ERR '" + req.Command.Name + "' is not supported by this proxy inside MULTI: no one server can answer it"
	case slices.ContainsFunc(req.Keys, protocol.IsReserved):
		refusal = "ERR keys that start with " + protocol.ReservedPrefix + " are reserved for the proxy"
	case t.size > maxTransactionBytes:
		refusal = fmt.Sprintf("ERR the transaction is larger than this proxy's limit of %d MiB", maxTransactionBytes>>20)
	}
	if refusal != "" {
		t.spoil()
		return c.refuse(refusal)
	}
	if !t.spoiled {
		queued := queuedCommand{command: req.Command, wire: wire, keys: cloneWords(req.Keys)}
		if callsFunction(req.Command) {
			queued.function = string(req.Args[1])
		}
		t.queue = append(t.queue, queued)
	}
	return c.answer(replyQueued)
}

// wireInTransaction returns what a server should run for req, or nil if nothing serves.
func wireInTransaction(c *Client, req *protocol.Request) []byte {
	switch req.Command.Name {
	case "eval", "eval_ro":
		c.learnScript(req.Args[1])
	case "evalsha", "evalsha_ro":
		// A transaction cannot be retried, so it takes the script along.
		if known := c.knownScript(req.Args[1]); known != nil {
			return known.appendEval(nil, req.Command, req.Args)
		}
	case "ping", "echo":
		return bulkArray(req.Args...)
	case "fcall", "fcall_ro", "publish", "spublish", "time", "unwatch":
	default:
		if req.Action == protocol.Answer && bytes.Equal(req.Reply, replyOK) {
			return wireUnwatch // which, inside MULTI, does nothing but say OK
		}
		// A special command with keys is one that blocks, though never inside MULTI.
		if req.Action != protocol.Forward && len(req.Keys) == 0 {
			return nil
		}
	}
	return bytes.Clone(req.Wire)
}
