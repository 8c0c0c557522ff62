package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type blocking struct{ stateless }

func (*blocking) handle(*Client, *protocol.Request) Outcome { return Pass }
