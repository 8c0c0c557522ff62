package stampede

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// isMultiGet reports whether op is an MGET of several keys that a lease covers.
func isMultiGet(op *stage.Op) bool {
	return op.Command.Name == "mget" && len(op.Keys) > 1 && op.Client.Private == nil && op.Prelude == 0
}

// readMany waits for each missing key as a GET would. If any has been set by then
// it reads them all again, so the client always gets the reply to one MGET.
func (g *guard) readMany(op *stage.Op, done stage.Done) {
	g.next.Handle(op, func(first stage.Result) {
		exchange := protocol.Exchange{Shape: protocol.Items, Keys: len(op.Keys)}
		_, _, _ = new(resp.Codec).Scan(&exchange, first.Reply) // the pool has checked it
		if first.Err != nil || exchange.Misses == 0 {
			done(first)
			return
		}
		first.Reply = bytes.Clone(first.Reply)
		pending, outdated := 1, false
		waited := func() {
			switch pending--; {
			case pending > 0:
			case outdated:
				g.next.Handle(op, done)
			default:
				done(first)
			}
		}
		items := first.Reply[exchange.Head:]
		for i, size := range exchange.Sizes {
			item := stage.Result{Reply: items[:size]}
			if items = items[size:]; !IsMiss(op, item) {
				continue
			}
			pending++
			one := g.env.Derive(op, resp.AppendCommand(nil, op.Args[0], op.Keys[i]))
			item.Reply = append([]byte("*1\r\n"), item.Reply...)
			g.missed(one, item, func(result stage.Result) {
				outdated = outdated || !IsMiss(one, result)
				waited()
			})
		}
		waited()
	})
}
