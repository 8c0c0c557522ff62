package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type scripting struct{ stateless }

func (*scripting) handle(*Client, *protocol.Request) Outcome { return Pass }

type scriptCache struct{}
