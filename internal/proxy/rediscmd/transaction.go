package rediscmd

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// maxTransactionBytes, with the bookkeeping, is about a million commands.
const maxTransactionBytes = 128 << 20

var (
	replyQueued = command.Reply([]byte("+QUEUED\r\n"))
	wireMulti   = command.Array("MULTI")
	wireExec    = command.Array("EXEC")
	wireUnwatch = command.Array("UNWATCH")
)

// transaction collects the commands between MULTI and EXEC. No server hears of
// them before EXEC, so a client can never leave a shared connection inside MULTI.
type transaction struct {
	open, spoiled bool
	queue         []queuedCommand
	size          int
	watch         *watch // nil unless keys are watched
}

// A queuedCommand owns its bytes.
type queuedCommand struct {
	command *protocol.Command
	wire    []byte
	keys    [][]byte
	// function is the one that an FCALL names.
	function string
}

// spoil makes an open transaction's EXEC abort, as a refused command must.
func (t *transaction) spoil() { t.spoiled, t.queue = t.open, nil }

func (t *transaction) footprint() (size int) {
	if t.queue != nil {
		size = t.size
	}
	if t.watch != nil {
		size += min(t.watch.size, maxWatchedBytes)
	}
	return size
}

func (c *Client) multi(*protocol.Request) stage.Result {
	if c.transaction.open {
		return command.Error("ERR MULTI calls can not be nested")
	}
	c.transaction.open = true
	return command.OK
}

func (c *Client) discard(req *protocol.Request) stage.Result {
	if !c.transaction.open {
		return command.Error("ERR DISCARD without MULTI")
	}
	return c.unwatch(req)
}

func (c *Client) unwatch(*protocol.Request) stage.Result {
	c.endTransaction()
	return command.OK
}

func (c *Client) endTransaction() {
	if w := c.transaction.watch; w != nil {
		w.release()
	}
	c.transaction = transaction{}
}

// noteRejection follows the parser's refusal of a command that it knows.
func (c *Client) noteRejection(req *protocol.Request) command.Outcome {
	if req.Command.Verb == verb.Exec {
		c.endTransaction()
		return c.refuse("EXECABORT Transaction discarded because of: wrong number of arguments for 'exec' command")
	}
	c.transaction.spoil()
	return command.Pass
}

func (c *Client) enqueue(req *protocol.Request) stage.Result {
	t, wire := &c.transaction, c.wireInTransaction(req)
	t.size += len(wire) + command.BookkeepingBytes
	for _, key := range req.Keys {
		t.size += len(key) + command.BookkeepingBytes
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
		return command.Error(refusal)
	}
	if !t.spoiled {
		queued := queuedCommand{command: req.Command, wire: wire, keys: protocol.CloneWords(req.Keys)}
		if req.Command.Verb == verb.FCall {
			queued.function = string(req.Args[1])
		}
		t.queue = append(t.queue, queued)
	}
	return replyQueued
}

// wireInTransaction returns what a server should run for req, or nil if nothing serves.
func (c *Client) wireInTransaction(req *protocol.Request) []byte {
	switch req.Command.Verb {
	case verb.Eval:
		c.learnScript(req.Args[1])
	case verb.EvalSHA:
		// A transaction cannot be retried, so it takes the script along.
		if known := c.knownScript(req.Args[1]); known != nil {
			return known.appendEval(nil, req.Command, req.Args)
		}
	case verb.Ping, verb.Echo:
		return command.Array(req.Args...)
	case verb.Select: // of the same database
		return wireUnwatch
	case verb.Copy:
		return resp.WithoutDatabase(req).Wire
	case verb.FCall, verb.Publish, verb.Time, verb.Unwatch:
	default:
		if req.Action == protocol.Answer && bytes.Equal(req.Reply, command.OK.Reply) {
			return wireUnwatch // which, inside MULTI, does nothing but say OK
		}
		// A special command with keys is one that blocks, though never inside MULTI.
		if req.Action != protocol.Forward && len(req.Keys) == 0 {
			return nil
		}
	}
	return bytes.Clone(req.Wire)
}
