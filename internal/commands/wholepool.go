package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type wholePool struct{ stateless }

func (*wholePool) handle(*Client, *protocol.Request) Outcome { return Pass }
