package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type tracking struct{ stateless }

func (*tracking) handle(*Client, *protocol.Request) Outcome { return Pass }
