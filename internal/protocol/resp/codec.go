// Package resp is Redis's wire protocol: it parses requests, finds their keys
// through one command table, and finds where replies end. Wherever the proxy
// answers in a server's place, it uses the server's words.
package resp

import "github.com/cacheproxy/cacheproxy/internal/protocol"

// Scratch space is at most a small multiple of the input, so it is only worth
// a look after a large input buffer. Past these sizes it is given back.
const (
	largeInput = 128 << 10
	keptWords  = 4096
	keptBytes  = 64 << 10
)

// Codec implements protocol.Codec for RESP. It is not safe for concurrent use.
type Codec struct {
	limits protocol.Limits

	args  [][]byte
	keys  [][]byte // used when the keys are not adjacent arguments
	words []byte   // the unquoted words of an inline request
	wire  []byte   // a request that had to be re-encoded
	reply []byte

	sawLargeInput bool
}

var _ protocol.Codec = (*Codec)(nil)

// NewCodec returns a Codec that refuses requests beyond limits.
func NewCodec(limits protocol.Limits) *Codec {
	return &Codec{limits: limits}
}

// Parse implements protocol.Codec.
func (c *Codec) Parse(state *protocol.ParseState, in []byte, req *protocol.Request) int {
	if c.sawLargeInput {
		c.releaseScratch()
	}
	c.sawLargeInput = cap(in) > largeInput
	*req = protocol.Request{}

	switch {
	case len(in) == 0:
		return 0
	case state.Scanned == 0 && state.Pending|state.Discard != 0:
		return c.skipRefused(state, in, req)
	case in[0] == '*':
		return c.parseArray(state, in, req)
	default:
		return c.parseInline(state, in, req)
	}
}

// releaseScratch also clears the slices it keeps, which would otherwise pin the
// large buffer they point into.
func (c *Codec) releaseScratch() {
	clear(c.args)
	clear(c.keys)
	c.args = emptied(c.args, keptWords)
	c.keys = emptied(c.keys, keptWords)
	c.words = emptied(c.words, keptBytes)
	c.wire = emptied(c.wire, keptBytes)
	c.reply = emptied(c.reply, keptBytes)
}

func emptied[T any](scratch []T, kept int) []T {
	if cap(scratch) > kept {
		return nil
	}
	return scratch[:0]
}

// AppendSubset implements protocol.Codec.
func (c *Codec) AppendSubset(dst []byte, req *protocol.Request, positions []int) []byte {
	// The arguments of a command that splits are equal groups, each led by a key.
	group := (len(req.Args) - 1) / len(req.Keys)
	dst = AppendArray(dst, 1+group*len(positions))
	dst = AppendBulk(dst, req.Args[0])
	for _, position := range positions {
		dst = AppendBulk(dst, req.Args[1+position*group:][:group]...)
	}
	return dst
}

// AppendError implements protocol.Codec.
func (c *Codec) AppendError(dst []byte, kind protocol.ErrorKind, message string) []byte {
	if kind == protocol.CrossServer {
		return AppendError(dst, "CROSSSLOT "+message)
	}
	return AppendError(dst, "ERR "+message)
}

// AppendItemsHead implements protocol.Codec.
func (c *Codec) AppendItemsHead(dst []byte, keys int) []byte { return AppendArray(dst, keys) }

// AppendItemsTail implements protocol.Codec. An array has no terminator.
func (c *Codec) AppendItemsTail(dst []byte) []byte { return dst }

// AppendMisses implements protocol.Codec.
func (c *Codec) AppendMisses(dst []byte, shape protocol.Shape, keys int) []byte {
	return Version(2).Misses(dst, shape, keys)
}

var heartbeat = AppendCommand(nil, "PING")

// Heartbeat implements protocol.Codec.
func (c *Codec) Heartbeat() []byte { return heartbeat }

// answer has the proxy send reply, which was appended to c.reply[:0].
func (c *Codec) answer(req *protocol.Request, reply []byte) {
	c.reply = reply
	req.Action, req.Reply = protocol.Answer, reply
	req.Keys, req.Wire = nil, nil
}

// reject answers with an error. The connection lives on.
func (c *Codec) reject(req *protocol.Request, message string) {
	c.answer(req, AppendError(c.reply[:0], message))
	req.Rejected = true
}
