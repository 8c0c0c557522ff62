package commands

import (
	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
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
