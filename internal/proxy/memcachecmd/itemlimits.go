package memcachecmd

import (
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A binary add, replace, append or prepend travels as an ms, and a server removes the old
// value when it finds an ms too large. So the proxy asks for its -I, and refuses first.

// maxItemLimits is how many servers a loop knows of before it starts afresh.
const maxItemLimits = 4096

// ItemLimits has the -I of the servers that one event loop has asked.
type ItemLimits struct{ byAddress map[string]itemLimit }

type itemLimit struct {
	size       int    // zero if the server would not say
	connection uint64 // on which it was asked; a server that restarts may have another limit
}

func (all *ItemLimits) guard(routes command.Routes) command.Via {
	return func(op *stage.Op, next stage.Handler, done stage.Done) {
		size := memcache.ItemSize(op.Args, op.Keys[0])
		if op.Pool.NamespaceOf(op.Keys[0]) != nil {
			size += protocol.VersionSuffixSize
		}
		all.find(routes, routing.Place{Pool: op.Pool, Server: op.Owner}, func(limit int) {
			if limit > 0 && size > limit {
				done(stage.Result{Reply: memcache.TooLarge(), Failed: true})
			} else {
				next.Handle(op, done)
			}
		})
	}
}

// find gives the last known limit of a server that does not answer.
func (all *ItemLimits) find(routes command.Routes, at routing.Place, then func(limit int)) {
	server := routes.Server(at)
	last, known := all.byAddress[at.Address()]
	if known && last.connection == server.Connection() || !server.Available() || routes.OutOfService(at) {
		then(last.size)
		return
	}
	server.Send(stage.Client{}, []byte(memcache.ItemLimitRequest), protocol.Statistics, func(result stage.Result) {
		if result.Err == nil {
			last.size = memcache.ItemLimit(result.Reply)
			if last.connection = server.Connection(); all.byAddress == nil || len(all.byAddress) >= maxItemLimits {
				all.byAddress = map[string]itemLimit{}
			}
			all.byAddress[at.Address()] = last
		}
		then(last.size)
	})
}
