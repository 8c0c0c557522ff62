package commands

import (
	"bytes"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// A share is the part of a transaction that one server runs atomically.
type share struct {
	at     place
	pieces []piece
	watch  *watch // set if the watched keys are here
}

// A piece is a queued command or, of one that splits, some keys.
type piece struct {
	queuedCommand
	index     int   // of the command in the queue
	positions []int // of keys among the command's; nil for all of them
}

// A unit is where keys must be to share an atomic step: one server or, in a
// Cluster, one slot.
type unit struct {
	place
	slot int
}

func (c *Client) unitOf(key []byte) unit {
	route := c.Locate(key)
	u := unit{place: place{route.Pool, route.Owner}}
	if route.Pool.IsCluster() {
		u.slot = placement.Slot(key)
	}
	return u
}

// divide groups a transaction under the newest plan. The watched keys' share
// comes first. It reports false if a command that cannot split would have to.
func (c *Client) divide(queue []queuedCommand, w *watch) (shares []*share, divisible bool) {
	pieces := make([]piece, 0, len(queue))
	for index, q := range queue {
		if !q.publishes() {
			pieces = append(pieces, piece{queuedCommand: q, index: index})
		}
	}
	return c.dividePieces(pieces, w)
}

func (c *Client) dividePieces(pieces []piece, w *watch) (shares []*share, divisible bool) {
	byUnit := map[unit]*share{}
	shareOf := func(key []byte) *share {
		u := c.unitOf(key)
		if byUnit[u] == nil {
			byUnit[u] = &share{at: u.place}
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
		shares = append(shares, &share{at: place{c.Home(), 0}})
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
				s.pieces = append(s.pieces, p.narrowed(c, some))
			}
		}
	}
	return shares, divisible
}

// narrowed returns the piece with only the keys at the given positions.
func (p piece) narrowed(c *Client, positions []int) piece {
	narrow := piece{index: p.index, queuedCommand: queuedCommand{command: p.command}}
	narrow.wire = c.Codec().AppendSubset(nil, &protocol.Request{Args: argsOf(p.wire), Keys: p.keys}, positions)
	for _, position := range positions {
		narrow.keys = append(narrow.keys, p.keys[position])
		if p.positions != nil {
			position = p.positions[position]
		}
		narrow.positions = append(narrow.positions, position)
	}
	return narrow
}

// argsOf takes apart a request that the codec has checked.
func argsOf(wire []byte) [][]byte {
	_, args, _, _, _ := redcon.ReadNextCommand(wire, nil)
	return args
}

// execReplies has one entry for each queued command.
type execReplies []execReply

type execReply struct {
	keys  int
	whole []byte   // if set, the reply; for a split command, OK or an error
	items [][]byte // of a split MGET
	count int64    // of a split DEL
}

func newExecReplies(queue []queuedCommand) execReplies {
	replies := make(execReplies, len(queue))
	for i, q := range queue {
		replies[i].keys = len(q.keys)
	}
	return replies
}

// record takes the reply to a piece. One failed piece fails its whole command.
func (replies execReplies) record(p piece, reply []byte) {
	r := &replies[p.index]
	switch {
	case p.positions == nil, reply[0] == '-', p.command.Split == protocol.SplitStatus && r.whole == nil:
		r.whole = bytes.Clone(reply)
	case p.command.Split == protocol.SplitCount:
		r.count += numberOf(reply)
	case p.command.Split == protocol.SplitItems:
		if r.items == nil {
			r.items = make([][]byte, r.keys)
		}
		for i, item := range itemsOf(bytes.Clone(reply), len(p.positions)) {
			r.items[p.positions[i]] = item
		}
	}
}

// join returns the reply to EXEC.
func (replies execReplies) join() []byte {
	joined := redcon.AppendArray(nil, len(replies))
	for _, r := range replies {
		switch {
		case r.whole != nil:
			joined = append(joined, r.whole...)
		case r.items != nil:
			joined = append(redcon.AppendArray(joined, r.keys), bytes.Join(r.items, nil)...)
		default:
			joined = redcon.AppendInt(joined, r.count)
		}
	}
	return joined
}
