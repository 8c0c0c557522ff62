// Package memcachecmd serves memcached's special commands. None keeps state.
package memcachecmd

import (
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Handle serves a request that the table marks as special.
func Handle(s command.PoolSession, req *protocol.Request) command.Outcome {
	switch req.Command.Verb {
	case verb.Stats:
		return s.Alone(req, func(t *command.Task, req *protocol.Request) stage.Result { return stats(s, t, req) })
	case verb.Flush:
		return s.Alone(req, func(t *command.Task, req *protocol.Request) stage.Result { return command.Flush(s, t, req, emptyWrite) })
	case verb.Meta:
		return s.Forward(req, echoKey(protocol.CloneWords(req.Args)))
	}
	return command.Pass
}

func emptyWrite(key []byte) []byte {
	if !memcache.IsNameable(key) {
		return nil
	}
	return memcache.AppendMetaLine(nil, "md", key, " C18446744073709551615")
}

// echoKey serves an mg whose flag k the codec kept from the backend.
func echoKey(words [][]byte) command.Via {
	return func(op *stage.Op, next stage.Handler, done stage.Done) {
		next.Handle(op, func(result stage.Result) {
			if command.Succeeded(result) {
				result.Reply = memcache.WithKeyFlag(result.Reply, words)
			}
			done(result)
		})
	}
}
