package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type access struct{ stateless }

func (*access) handle(*Client, *protocol.Request) Outcome { return Pass }
