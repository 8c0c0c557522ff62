package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type subscriber struct{ stateless }

func (*subscriber) handle(*Client, *protocol.Request) Outcome { return Pass }
