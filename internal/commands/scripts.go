package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type scripting struct{ stateless }

func (*scripting) handle(c *Client, req *protocol.Request) Outcome {
	if req.Action != protocol.Special {
		return Pass
	}
	switch req.Command.Name {
	case "eval", "evalsha", "fcall", "eval_ro", "evalsha_ro", "fcall_ro":
		return c.forward(req, nil)
	}
	return Pass
}

type scriptCache struct{}
