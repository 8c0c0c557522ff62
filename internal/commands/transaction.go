package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type transaction struct{ stateless }

func (*transaction) handle(*Client, *protocol.Request) Outcome { return Pass }
