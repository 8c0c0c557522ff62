package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type tracking struct{ stateless }

func (*tracking) handle(*Client, *protocol.Request) Outcome { return Pass }

// forwardTracked forwards a request whose reads the client may cache.
func (c *Client) forwardTracked(req *protocol.Request) Outcome { return c.forward(req, nil) }
