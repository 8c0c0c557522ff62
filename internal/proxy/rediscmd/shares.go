package rediscmd

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A share is the part of a transaction that one server runs atomically.
type share struct {
	at     routing.Place
	pieces []piece
	watch  *watch // set if the watched keys are here
}

// A piece is a queued command or, of one that splits, some keys.
type piece struct {
	queuedCommand
	index     int   // of the command in the queue
	positions []int // of keys among the command's; nil for all of them
}

// piecesOf sets apart the messages to publish, which belong to no share.
func piecesOf(queue []queuedCommand) (pieces, messages []piece) {
	pieces = make([]piece, 0, len(queue))
	for index, q := range queue {
		if p := (piece{queuedCommand: q, index: index}); q.command.Verb == verb.Publish {
			messages = append(messages, p)
		} else {
			pieces = append(pieces, p)
		}
	}
	return pieces, messages
}

// divide groups a transaction under the newest plan. The watched keys' share
// comes first. It reports false if a command that cannot split would have to.
func (c *Client) divide(pieces []piece, w *watch) (shares []*share, divisible bool) {
	routes, byUnit := c.Routes(), map[command.Unit]*share{}
	shareOf := func(key []byte) *share {
		u := routes.UnitOf(key)
		if byUnit[u] == nil {
			byUnit[u] = &share{at: u.Place}
			shares = append(shares, byUnit[u])
		}
		return byUnit[u]
	}
	if w != nil && len(w.keys) > 0 {
		shareOf(w.keys[0]).watch = w
	}
	// Commands with no keys join the first share.
	for i := 0; len(shares) == 0 && i < len(pieces); i++ {
		if len(pieces[i].keys) > 0 {
			shareOf(pieces[i].keys[0])
		}
	}
	if len(shares) == 0 && len(pieces) > 0 {
		shares = append(shares, &share{at: routing.Place{Pool: routes.Home}})
	}
	divisible = true
	for _, p := range pieces {
		if len(p.keys) <= 1 {
			s := shares[0]
			if len(p.keys) == 1 {
				s = shareOf(p.keys[0])
			}
			s.pieces = append(s.pieces, p)
			continue
		}
		positions := map[*share][]int{}
		for position, key := range p.keys {
			s := shareOf(key)
			positions[s] = append(positions[s], position)
		}
		whole := len(positions) == 1 || p.command.Split == protocol.NoSplit
		divisible = divisible && (!whole || len(positions) == 1)
		for s, some := range positions {
			if whole {
				s.pieces = append(s.pieces, p)
			} else {
				s.pieces = append(s.pieces, p.narrowed(c.Codec(), some))
			}
		}
	}
	return shares, divisible
}

// narrowed returns the piece with only the keys at the given positions.
func (p piece) narrowed(codec protocol.Codec, positions []int) piece {
	narrow := piece{index: p.index, queuedCommand: queuedCommand{command: p.command}}
	narrow.wire = codec.AppendSubset(nil, &protocol.Request{Args: resp.Value(p.wire).Words(), Keys: p.keys}, positions)
	for _, position := range positions {
		narrow.keys = append(narrow.keys, p.keys[position])
		if p.positions != nil {
			position = p.positions[position]
		}
		narrow.positions = append(narrow.positions, position)
	}
	return narrow
}

var (
	readingExec = &protocol.Command{Name: "exec", Verb: verb.Exec}
	writingExec = &protocol.Command{Name: "exec", Traits: protocol.Write}

	scriptedExec  = &protocol.Command{Name: "exec", Traits: protocol.Write | protocol.Script}
	unboundedExec = &protocol.Command{Name: "exec", Traits: protocol.Write | protocol.Script | protocol.Unbounded}
)

// exec returns the EXEC whose traits cover all that the command may change.
func (q queuedCommand) exec() *protocol.Command {
	switch {
	case q.command.Is(protocol.Script) && len(q.keys) == 0:
		return unboundedExec
	case q.command.Is(protocol.Script):
		return scriptedExec
	case q.command.Is(protocol.Write):
		return writingExec
	}
	return readingExec
}

// request is the share as one transaction.
func (s *share) request() *protocol.Request {
	req := &protocol.Request{Action: protocol.Forward, Command: readingExec, Prelude: 1 + len(s.pieces)}
	size := len(wireMulti) + len(wireExec)
	for _, p := range s.pieces {
		size += len(p.wire)
	}
	req.Wire = append(make([]byte, 0, size), wireMulti...)
	for _, p := range s.pieces {
		req.Wire, req.Keys = append(req.Wire, p.wire...), append(req.Keys, p.keys...)
		if exec := p.exec(); exec.Traits&^req.Command.Traits != 0 {
			req.Command = exec
		}
	}
	req.Wire = append(req.Wire, wireExec...)
	if s.watch != nil {
		req.Keys = append(req.Keys, s.watch.keys...)
	}
	slices.SortFunc(req.Keys, bytes.Compare)
	req.Keys = slices.CompactFunc(req.Keys, bytes.Equal)
	return req
}

// execReplies has one entry for each queued command.
type execReplies []execReply

type execReply struct {
	keys  int
	whole []byte       // if set, the reply; for a split command, OK or an error
	items []resp.Value // of a split MGET
	count int64        // of a split DEL
}

func newExecReplies(queue []queuedCommand) execReplies {
	replies := make(execReplies, len(queue))
	for i, q := range queue {
		replies[i].keys = len(q.keys)
	}
	return replies
}

// recordShare reports false unless the share's transaction ran.
func (replies execReplies) recordShare(s *share, result stage.Result) bool {
	if result.Err != nil || result.Reply[0] != '*' || resp.Value(result.Reply).IsNull() {
		return false
	}
	for i, item := range itemsOf(result.Reply, len(s.pieces)) {
		replies.record(s.pieces[i], item)
	}
	return true
}

// itemsOf cuts up an array that must have count items. If it has not, each is an error.
func itemsOf(array resp.Value, count int) []resp.Value {
	if items := array.Items(); len(items) == count {
		return items
	}
	return slices.Repeat([]resp.Value{resp.AppendError(nil, "ERR a server's reply to EXEC does not fit the transaction")}, count)
}

// record keeps the reply to a piece. One failed piece fails its whole command.
func (replies execReplies) record(p piece, reply resp.Value) {
	r := &replies[p.index]
	switch {
	case p.positions == nil, reply[0] == '-', p.command.Split == protocol.SplitStatus && r.whole == nil:
		r.whole = reply
	case p.command.Split == protocol.SplitCount:
		r.count += reply.Int()
	case p.command.Split == protocol.SplitItems:
		if r.items == nil {
			r.items = make([]resp.Value, r.keys)
		}
		for i, item := range itemsOf(reply, len(p.positions)) {
			r.items[p.positions[i]] = item
		}
	}
}

// join returns the reply to EXEC.
func (replies execReplies) join() []byte {
	joined := resp.AppendArray(nil, len(replies))
	for _, r := range replies {
		switch {
		case r.whole != nil:
			joined = append(joined, r.whole...)
		case r.items != nil:
			joined = append(resp.AppendArray(joined, r.keys), slices.Concat(r.items...)...)
		default:
			joined = resp.AppendInt(joined, r.count)
		}
	}
	return joined
}
