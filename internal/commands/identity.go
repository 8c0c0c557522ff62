package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type identity struct{ stateless }

func (*identity) handle(*Client, *protocol.Request) Outcome { return Pass }

type serverInfo struct{}
