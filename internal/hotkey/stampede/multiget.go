package stampede

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// isMultiGet reports whether op is an MGET of several keys that a lease covers.
func isMultiGet(op *stage.Op) bool {
	return op.Command.Is(protocol.Get) && op.Command.Shape == protocol.Items && len(op.Keys) > 1 && op.Client.Private == nil && op.Prelude == 0
}

// readMany waits for each missing key as a GET would. If any has been set by then
// it reads them all again, so the client always gets the reply to one MGET.
func (g *guard) readMany(op *stage.Op, done stage.Done) {
	g.next.Handle(op, func(first stage.Result) {
		misses := store.Misses(g.env, op, first)
		if len(misses) == 0 {
			done(first)
			return
		}
		first.Reply = bytes.Clone(first.Reply)
		pending, outdated := len(misses), false
		for _, miss := range misses {
			g.missed(miss.Op, miss.Result, func(result stage.Result) {
				outdated = outdated || !store.IsMiss(miss.Op, result)
				switch pending--; {
				case pending > 0:
				case outdated:
					g.next.Handle(op, done)
				default:
					done(first)
				}
			})
		}
	})
}
