package commands

import (
	"bytes"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var replyOK = redcon.AppendOK(nil)

// ok answers a RESP command that has nothing to say.
func (c *Client) ok() Outcome { return c.answer(replyOK) }

func (c *Client) answer(reply []byte) Outcome {
	c.Answer(reply)
	return Done
}

// refuse answers with a RESP error, which starts with its code, such as ERR.
func (c *Client) refuse(message string) Outcome {
	c.Refuse(redcon.AppendError(nil, message))
	return Done
}

// forward routes a request, so that it pipelines like a plain one.
func (c *Client) forward(req *protocol.Request, via Via) Outcome {
	if c.tracking.forward(c, req, via) {
		return Done
	}
	return Wait
}

// alone gives a command the session to itself: start runs once nothing is in
// flight, and must lead to finish.
func (c *Client) alone(start func()) Outcome {
	if !c.Idle() {
		return Wait
	}
	c.Suspend()
	start()
	return Done
}

// finish answers a command that ran alone.
func (c *Client) finish(result stage.Result) {
	if succeeded(result) {
		c.Answer(result.Reply)
	} else {
		c.Refuse(c.replyOf(result))
	}
	c.Resume()
}

// replyOf turns a failure into an error reply.
func (c *Client) replyOf(result stage.Result) []byte {
	if result.Err != nil {
		return c.Codec().AppendError(nil, protocol.ServerError, result.Err.Message)
	}
	return result.Reply
}

func succeeded(result stage.Result) bool { return result.Err == nil && !result.Failed }

// worstOf returns the first failure, or else the first result.
func worstOf(results []stage.Result) stage.Result {
	return results[max(0, slices.IndexFunc(results, func(r stage.Result) bool { return !succeeded(r) }))]
}

func retained(result stage.Result) *stage.Result {
	result.Reply = bytes.Clone(result.Reply)
	return &result
}
