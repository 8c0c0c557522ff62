package rediscmd

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	refusalSpread = "CROSSSLOT The transaction's keys are on different servers, so nothing was run. " +
		"Give them one {hash tag}, or set allow: [split_transactions] on the listener to run one transaction a server"
	refusalIndivisible = "CROSSSLOT A command in the transaction has keys on different servers, so nothing was run"
)

// exec forwards a transaction as one request, so that it pipelines, unless it needs several steps.
func (c *Client) exec(req *protocol.Request) command.Outcome {
	t := &c.transaction
	if !t.open {
		return c.refuse("ERR EXEC without MULTI")
	}
	pieces, messages := piecesOf(t.queue)
	shares, divisible := c.divide(pieces, t.watch)
	var answer stage.Result
	switch {
	case t.spoiled:
		answer = command.Error("EXECABORT Transaction discarded because of previous errors.")
	case t.watch != nil && t.watch.failed:
		answer = command.Error("EXECABORT Transaction discarded because WATCH failed.")
	case t.watch != nil && t.watch.database != c.Database():
		answer = command.Error("EXECABORT Transaction discarded because " + watchedElsewhere + ".")
	case t.watch != nil && !t.watch.intact():
		answer = command.NullArray(c)
	case len(shares) > 1 && !c.Listener().Allows(config.AllowSplitTransactions):
		answer = command.Error(refusalSpread)
	case !divisible:
		answer = command.Error(refusalIndivisible)
	case t.watch != nil || len(shares) > 1 || len(messages) > 0 || slices.ContainsFunc(pieces, piece.callsFunction):
		return c.Alone(req, func(task *command.Task, _ *protocol.Request) stage.Result {
			return c.execInSteps(task, shares, messages)
		})
	case len(shares) == 0:
		answer = command.Reply(resp.AppendArray(nil, 0))
	default:
		outcome := c.forwardAnywhere(shares[0].request(), nil)
		if outcome == command.Done {
			c.endTransaction()
		}
		return outcome
	}
	c.endTransaction()
	return c.Answer(answer)
}

func (p piece) callsFunction() bool { return p.function != "" }

// execInSteps runs the share that decides, if there is one, then the others, and
// last publishes, so that a subscriber who hears of a write can read it. A share that
// fails, unless it decides, gives its error as the reply to each of its commands.
func (c *Client) execInSteps(t *command.Task, shares []*share, messages []piece) stage.Result {
	queue, watch := c.transaction.queue, c.transaction.watch
	c.transaction = transaction{watch: watch}
	defer c.endTransaction()
	if c.WillCache() {
		t.AfterAnswer = func() { c.Revoke(keysRead(queue)) }
	}
	replies := newExecReplies(queue)
	for decides := watch != nil || len(shares) == 1; len(shares) > 0; decides = false {
		round, table := shares, c.Routes().Table
		if decides {
			round = shares[:1]
		}
		shares = shares[len(round):]
		for i, result := range c.runShares(t, round) {
			if replies.recordShare(round[i], result) {
				continue
			}
			if smaller := c.divideAgain(round[i], result, table); smaller != nil {
				shares = append(shares, smaller...)
				continue
			}
			if decides {
				return result
			}
			for _, p := range round[i].pieces {
				replies.record(p, replyOf(result))
			}
		}
	}
	for i, result := range t.All(len(messages), func(i int, done stage.Done) { c.Publish(resp.Value(messages[i].wire).Words(), done) }) {
		replies.record(messages[i], replyOf(result))
	}
	return command.Reply(replies.join())
}

// runShares runs transactions side by side. That of the watched keys comes alone.
func (c *Client) runShares(t *command.Task, shares []*share) []stage.Result {
	c.provideFunctions(t, shares)
	if first := shares[0]; first.watch != nil {
		return []stage.Result{first.watch.exec(t, first.request())}
	}
	return t.All(len(shares), func(i int, done stage.Done) { c.Run(shares[i].request(), c.Client(), done) })
}

// divideAgain returns the parts of a share whose keys have parted while it was held
// for a reshard, or else nil.
func (c *Client) divideAgain(s *share, result stage.Result, before *routing.Table) []*share {
	parted := result.Failed && bytes.HasPrefix(result.Reply, []byte("-CROSSSLOT")) && c.Routes().Table != before
	if parted && s.watch == nil && c.Listener().Allows(config.AllowSplitTransactions) {
		if smaller, divisible := c.divide(s.pieces, nil); divisible {
			return smaller
		}
	}
	return nil
}

func replyOf(result stage.Result) []byte {
	if result.Err != nil {
		return resp.AppendError(nil, "ERR "+result.Err.Message)
	}
	return result.Reply
}

// keysRead are those whose values a client may cache from the reply to EXEC.
func keysRead(queue []queuedCommand) (keys [][]byte) {
	for _, q := range queue {
		if !q.command.Is(protocol.Write) || q.command.Is(protocol.Script) {
			keys = append(keys, q.keys...)
		}
	}
	return keys
}
