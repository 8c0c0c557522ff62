package commands

import (
	"bytes"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	refusalSpread = "CROSSSLOT The transaction's keys are on different servers, so nothing was run. " +
		"Give them one {hash tag}, or set allow: [split_transactions] on the listener to run one transaction a server"
	refusalIndivisible = "CROSSSLOT A command in the transaction has keys on different servers, so nothing was run"
)

var (
	readingExec = &protocol.Command{Name: "exec"}
	writingExec = &protocol.Command{Name: "exec", Traits: protocol.Write}

	scriptedExec  = &protocol.Command{Name: "exec", Traits: protocol.Write | protocol.Script}
	unboundedExec = &protocol.Command{Name: "exec", Traits: protocol.Write | protocol.Script | protocol.Unbounded}
)

func (t *transaction) exec(c *Client) Outcome {
	shares, divisible := c.divide(t.queue, t.watch)
	refusal := ""
	switch {
	case t.spoiled:
		refusal = "EXECABORT Transaction discarded because of previous errors."
	case t.watch != nil && t.watch.failed:
		refusal = "EXECABORT Transaction discarded because WATCH failed."
	case t.watch != nil && !t.watch.intact(c):
		t.reset(c)
		return c.answer(abortedReply(c))
	case len(shares) > 1 && !c.Listener().Allows(config.AllowSplitTransactions):
		refusal = refusalSpread
	case !divisible:
		refusal = refusalIndivisible
	}
	if refusal != "" {
		t.reset(c)
		return c.refuse(refusal)
	}
	if t.watch != nil || len(shares) > 1 || slices.ContainsFunc(t.queue, queuedCommand.needsSteps) {
		return c.alone(func() { t.execAlone(c, shares) })
	}
	var outcome Outcome
	if len(shares) == 0 {
		outcome = c.answer(redcon.AppendArray(nil, 0))
	} else if req := shares[0].request(); len(req.Keys) == 0 {
		outcome = c.forward(req, c.viaAnyServer)
	} else {
		outcome = c.forward(req, nil)
	}
	if outcome == Done {
		t.reset(c)
	}
	return outcome
}

func (q queuedCommand) needsSteps() bool { return q.function != "" || q.publishes() }

func (q queuedCommand) publishes() bool {
	return q.command.Name == "publish" || q.command.Name == "spublish"
}

// abortedReply is EXEC's when a watched key may have changed.
func abortedReply(c *Client) []byte {
	if c.Client().RESP3 {
		return []byte("_\r\n")
	}
	return []byte("*-1\r\n")
}

// exec returns the EXEC whose traits cover all that the command may change.
func (q queuedCommand) exec() *protocol.Command {
	switch {
	case q.command.Is(protocol.Script) && len(q.keys) == 0:
		return unboundedExec
	case q.command.Is(protocol.Script):
		return scriptedExec
	case q.command.Is(protocol.Write):
		return writingExec
	}
	return readingExec
}

// request is the share as one transaction.
func (s *share) request() *protocol.Request {
	req := &protocol.Request{Action: protocol.Forward, Command: readingExec, Prelude: 1 + len(s.pieces)}
	size := len(wireMulti) + len(wireExec)
	for _, p := range s.pieces {
		size += len(p.wire)
	}
	req.Wire = append(make([]byte, 0, size), wireMulti...)
	for _, p := range s.pieces {
		req.Wire, req.Keys = append(req.Wire, p.wire...), append(req.Keys, p.keys...)
		if exec := p.exec(); exec.Traits&^req.Command.Traits != 0 {
			req.Command = exec
		}
	}
	req.Wire = append(req.Wire, wireExec...)
	if s.watch != nil {
		req.Keys = append(req.Keys, s.watch.keys...)
	}
	slices.SortFunc(req.Keys, bytes.Compare)
	req.Keys = slices.CompactFunc(req.Keys, bytes.Equal)
	return req
}

// execAlone runs the share that decides, if there is one, then the others, and
// last publishes, so that a subscriber who hears of a write can read it.
func (t *transaction) execAlone(c *Client, shares []*share) {
	queue, watch := t.queue, t.watch
	*t = transaction{watch: watch}
	replies := newExecReplies(queue)
	var untracked [][]byte
	if c.tracking.wanted(c) {
		untracked = keysRead(queue)
	}
	finish := func(result stage.Result) {
		t.reset(c)
		c.finish(result)
		c.tracking.disown(c, untracked)
	}
	runRest := func(rest []*share) {
		c.runShares(rest, replies, func() {
			c.publishQueued(queue, replies, func() { finish(stage.Result{Reply: replies.join()}) })
		})
	}
	if watch == nil && len(shares) != 1 {
		runRest(shares)
		return
	}
	c.runShare(shares[0], replies, func(failure *stage.Result) {
		if failure != nil {
			finish(*failure)
		} else {
			runRest(shares[1:])
		}
	})
}

// keysRead are those whose values a client may cache from the reply to EXEC.
func keysRead(queue []queuedCommand) (keys [][]byte) {
	for _, q := range queue {
		if name := q.command.Name; !q.command.Is(protocol.Write) || name == "eval" || name == "evalsha" || name == "fcall" {
			keys = append(keys, q.keys...)
		}
	}
	return keys
}

// runShares runs transactions side by side. One that fails gives its error as
// the reply to each of its commands.
func (c *Client) runShares(shares []*share, replies execReplies, done func()) {
	steps := newCountdown(done)
	for _, s := range shares {
		steps.add()
		c.runShare(s, replies, func(failure *stage.Result) {
			if failure != nil {
				for _, p := range s.pieces {
					replies.record(p, c.replyOf(*failure))
				}
			}
			steps.end()
		})
	}
	steps.end()
}

// runShare records a share's replies, or else gives done what came instead.
func (c *Client) runShare(s *share, replies execReplies, done func(failure *stage.Result)) {
	table := c.View().Table
	heard := func(result stage.Result) {
		if result.Err == nil && result.Reply[0] == '*' && result.Reply[1] != '-' {
			for i, item := range itemsOf(result.Reply, len(s.pieces)) {
				replies.record(s.pieces[i], item)
			}
			done(nil)
			return
		}
		// While the share was held for a reshard, its keys may have parted.
		parted := result.Failed && bytes.HasPrefix(result.Reply, []byte("-CROSSSLOT")) && c.View().Table != table
		if parted && s.watch == nil && c.Listener().Allows(config.AllowSplitTransactions) {
			if smaller, divisible := c.dividePieces(s.pieces, nil); divisible {
				c.runShares(smaller, replies, func() { done(nil) })
				return
			}
		}
		done(&result)
	}
	var functions []string
	for _, p := range s.pieces {
		if p.function != "" {
			functions = append(functions, p.function)
		}
	}
	c.provideFunctions(s.at, functions, func() {
		if s.watch != nil {
			s.watch.exec(c, s.request(), heard)
		} else {
			c.Run(s.request(), c.Client(), heard)
		}
	})
}

// publishQueued sends the transaction's messages, in order, each to its channel's server.
func (c *Client) publishQueued(queue []queuedCommand, replies execReplies, done func()) {
	steps := newCountdown(done)
	for index, q := range queue {
		if !q.publishes() {
			continue
		}
		steps.add()
		c.publish(argsOf(q.wire), func(result stage.Result) {
			replies.record(piece{queuedCommand: q, index: index}, c.replyOf(result))
			steps.end()
		})
	}
	steps.end()
}
