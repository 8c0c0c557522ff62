package memcache

import (
	"math"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// The functions here check one family's arguments, in memcached's order so that
// a line with two faults gets the same error. The number of words is already
// known to be right.

func (c *Codec) parseRetrieval(line []byte, keys [][]byte, req *protocol.Request) {
	if len(keys) > c.limits.MaxArguments {
		reject(req, replyTooManyKeys)
		return
	}
	for _, key := range keys {
		if len(key) > maxKeyLength {
			reject(req, replyBadFormat)
			return
		}
	}
	req.Action, req.Keys, req.Wire = protocol.Forward, keys, line
	if !c.canonical {
		wire := appendRetrievalHead(c.scratch[:0], req)
		for _, key := range keys {
			wire = appendWord(wire, key)
		}
		c.finishWire(req, wire)
	}
}

func (c *Codec) parseTouchRetrieval(line []byte, req *protocol.Request) {
	_, ok := c.signed(req.Args[1])
	switch keys := req.Args[2:]; {
	case !ok:
		reject(req, replyBadExptime)
	case len(keys) == 0:
		answer(req, replyEnd)
	default:
		c.parseRetrieval(line, keys, req)
	}
}

// parseStorage reads a storage line and its data block, and returns the bytes to
// consume. After a bad line there is no telling where the data ends, so what
// follows is read as commands, as memcached reads it.
func (c *Codec) parseStorage(state *protocol.ParseState, cmd *command, in []byte, length int, req *protocol.Request) int {
	words := req.Args
	flags, flagsOK := c.unsigned(words[2], math.MaxUint32)
	exptime, exptimeOK := c.signed(words[3])
	size, sizeOK := c.dataSize(words[4])
	unique, uniqueOK := uint64(0), true
	if cmd.syntax == checkedStorage {
		unique, uniqueOK = c.unsigned(words[5], math.MaxUint64)
	}
	if len(words[1]) > maxKeyLength || !flagsOK || !exptimeOK || !sizeOK || !uniqueOK {
		reject(req, replyBadFormat)
		return length
	}

	block := int(size) + len(crlf)
	if c.oversized(size, length) {
		state.Discard = block
		c.refuseOversized(cmd, req)
		return length
	}
	end := length + block
	if consumed, ok := checkBlock(state, in, length, end, req); !ok {
		return consumed
	}

	if !c.forwardAsWritten(req, in[:end], cmd.minWords) {
		wire := appendSigned(appendSigned(appendUnsigned(c.startWire(req), flags), exptime), size)
		if cmd.syntax == checkedStorage {
			wire = appendUnsigned(wire, unique)
		}
		c.finishWire(req, append(append(wire, crlf...), in[length:end-len(crlf)]...))
	}
	return end
}

func (c *Codec) oversized(size int32, lineLength int) bool {
	return int(size) > c.limits.MaxValueSize || int(size)+len(crlf) > c.limits.MaxRequestSize-lineLength
}

// checkBlock reports whether in[length:end] is a whole and sound data block, and
// if not, how many bytes to consume.
func checkBlock(state *protocol.ParseState, in []byte, length, end int, req *protocol.Request) (consumed int, ok bool) {
	if len(in) < end {
		*req = protocol.Request{}
		state.Scanned, state.Needed = length-1, end
		return 0, false
	}
	if string(in[end-len(crlf):end]) != crlf {
		reject(req, replyBadChunk)
		return end, false
	}
	return end, true
}

func (c *Codec) dataSize(word []byte) (int32, bool) {
	size, ok := c.signed(word)
	return size, ok && size >= 0 && int(size) <= math.MaxInt32-len(crlf)
}

// refuseOversized answers a value that is too large. A set also removes the old
// value, as in memcached, or readers would go on seeing what it meant to replace.
func (c *Codec) refuseOversized(cmd *command, req *protocol.Request) {
	reject(req, replyTooLarge)
	if cmd == setCommand {
		req.Action, req.Command, req.Keys = protocol.Forward, &deleteCommand.Command, req.Args[1:2]
		c.encodeDelete(req)
	}
}

func (c *Codec) parseDelete(line []byte, req *protocol.Request) {
	options := req.Args[2:]
	if req.Quiet {
		options = options[:len(options)-1]
	}
	switch {
	case len(options) > 1 || len(options) == 1 && string(options[0]) != "0":
		reject(req, replyDeleteUsage)
	case len(req.Args[1]) > maxKeyLength:
		reject(req, replyBadFormat)
	case !c.forwardAsWritten(req, line, 2) || string(req.Args[1]) == noreply:
		c.encodeDelete(req)
	}
}

// encodeDelete keeps a key from ending the line as noreply, which from memcached
// 1.6.40 silences the server wherever it stands. Every other write ends in a number.
func (c *Codec) encodeDelete(req *protocol.Request) {
	wire := c.startWire(req)
	if string(req.Keys[0]) == noreply {
		wire = append(wire, " 0"...)
	}
	c.finishWire(req, wire)
}

func (c *Codec) parseArithmetic(line []byte, req *protocol.Request) {
	switch delta, ok := c.unsigned(req.Args[2], math.MaxUint64); {
	case len(req.Args[1]) > maxKeyLength:
		reject(req, replyBadFormat)
	case !ok:
		reject(req, replyBadDelta)
	case !c.forwardAsWritten(req, line, 3):
		c.finishWire(req, appendUnsigned(c.startWire(req), delta))
	}
}

func (c *Codec) parseTouch(line []byte, req *protocol.Request) {
	switch exptime, ok := c.signed(req.Args[2]); {
	case len(req.Args[1]) > maxKeyLength:
		reject(req, replyBadFormat)
	case !ok:
		reject(req, replyBadExptime)
	case !c.forwardAsWritten(req, line, 3):
		c.finishWire(req, appendSigned(c.startWire(req), exptime))
	}
}

func parseVerbosity(req *protocol.Request) {
	if _, ok := parseUnsigned(req.Args[1]); ok {
		answer(req, replyOK)
	} else {
		reject(req, replyBadFormat)
	}
}

func (c *Codec) parseFlush(req *protocol.Request) {
	wire := append(c.scratch[:0], req.Command.Name...)
	if len(req.Args) == 3 || len(req.Args) == 2 && !req.Quiet {
		delay, ok := c.signed(req.Args[1])
		if !ok {
			reject(req, replyBadExptime)
			return
		}
		wire = appendSigned(wire, delay)
	}
	req.Action = protocol.Special
	c.finishWire(req, wire)
}

// parseStatistics refuses the groups that change a shared server, or that list its
// keys or its other clients.
func (c *Codec) parseStatistics(req *protocol.Request) {
	wire := append(c.scratch[:0], req.Command.Name...)
	if len(req.Args) > 1 {
		switch string(req.Args[1]) {
		case "settings", "items", "slabs", "sizes":
			wire = appendWord(wire, req.Args[1])
		case "reset", "detail", "cachedump", "conns", "extstore", "sizes_enable", "sizes_disable":
			reject(req, replyStatsGroup)
			return
		default:
			reject(req, replyError)
			return
		}
	}
	req.Action = protocol.Special
	c.finishWire(req, wire)
}

// forwardAsWritten forwards a single-key request, and reports whether the
// client's own bytes will do. They will not if there is a word beyond those the
// backend needs, such as noreply.
func (c *Codec) forwardAsWritten(req *protocol.Request, written []byte, needed int) bool {
	req.Action, req.Keys, req.Wire = protocol.Forward, req.Args[1:2], written
	return c.canonical && len(req.Args) == needed
}

// startWire begins re-encoding a single-key request, up to its key.
func (c *Codec) startWire(req *protocol.Request) []byte {
	return appendWord(append(c.scratch[:0], req.Command.Name...), req.Keys[0])
}

func (c *Codec) finishWire(req *protocol.Request, wire []byte) {
	wire = append(wire, crlf...)
	c.scratch, req.Wire = wire, wire
}
