package memcache

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"math"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// The binary protocol ends here: each request becomes the text or meta command that
// does the same, and binaryreply.go turns that command's reply back. So nothing
// between the two knows which protocol the client speaks.

const (
	requestMagic  = 0x80
	responseMagic = 0x81
	headerSize    = 24

	// maxBody is where memcached stops dropping a body, and hangs up.
	maxBody = 1 << 30
	// maxLogin holds two user names and the longest password.
	maxLogin = 3 << 10
	// dontCreate, as a counter's expiry, leaves a missing one missing.
	dontCreate = math.MaxUint32
)

var (
	getsCommand       = lookup([]byte("gets"))
	gatsCommand       = lookup([]byte("gats"))
	metaGetCommand    = lookup([]byte("mg"))
	metaSetCommand    = lookup([]byte("ms"))
	metaCountCommand  = lookup([]byte("ma"))
	metaNoOpCommand   = lookup([]byte("mn"))
	versionCommand    = lookup([]byte("version"))
	quitCommand       = lookup([]byte("quit"))
	flushCommand      = lookup([]byte("flush_all"))
	statisticsCommand = lookup([]byte("stats"))
)

// A packet is a binary request whose parts fit its operation.
type packet struct {
	operation          operation
	extras, key, value []byte
	token              uint64 // zero for none
}

// parseBinary reads the request at the start of in, and returns the bytes to consume.
func (c *Codec) parseBinary(state *protocol.ParseState, in []byte, req *protocol.Request) int {
	if in[0] != requestMagic {
		hangUp(req, nil, "a binary request does not start with the magic byte")
		return len(in)
	}
	if len(in) < headerSize {
		return 0
	}
	state.Opcode, state.Opaque, state.Needed = in[1], binary.BigEndian.Uint32(in[12:]), 0
	code := opcodes[state.Opcode]
	keyAt, keySize := headerSize+int(in[4]), int(binary.BigEndian.Uint16(in[2:]))
	body := binary.BigEndian.Uint32(in[8:])
	valueAt, end := keyAt+keySize, headerSize+int(min(body, maxBody))

	switch op := code.operation; {
	case valueAt > end:
		hangUp(req, replyError, "a binary request is shorter than its parts")
		return len(in)
	case body > maxBody, keySize > maxKeyLength, op == opLogIn && body > maxLogin,
		op != opUnknown && !op.fits(keyAt-headerSize, keySize, end-valueAt):
		hangUp(req, replyBadFormat, "a binary request has a part of the wrong size")
		return len(in)
	case op == opUnknown:
		state.Discard = int(body)
		reject(req, replyError)
		return headerSize
	case len(in) < valueAt:
		return 0
	}

	p := packet{operation: code.operation, extras: in[headerSize:keyAt], key: in[keyAt:valueAt], token: binary.BigEndian.Uint64(in[16:])}
	switch {
	case p.operation.stores() && (c.overflows(&p, end-valueAt) || end > c.limits.MaxRequestSize):
		state.Discard = end - valueAt
		c.refuseOversizedPacket(&p, req)
		return valueAt
	case len(in) < end:
		state.Needed = end
		return 0
	case code.echoesKey:
		req.Echo = p.key
	}
	if code.quiet && p.operation == opGet && !state.Apart {
		if size := c.parseBurst(in, req); size > 0 {
			return size
		}
	}
	p.value = in[valueAt:end]
	c.translate(&p, req)
	// Half leaves room for the key, under any name that a stage may give it.
	if p.operation.stores() && p.operation != opSet && len(p.value) > leastItemLimit/2 {
		req.Action = protocol.Special
	}
	return end
}

// overflows reports whether a store's value is too large. An ms that a
// server finds too large removes the old value, as only a binary set may. So for
// the other stores this counts as the server will.
func (c *Codec) overflows(p *packet, size int) bool {
	if p.operation != opSet {
		size = itemSize(p.key, size, len(p.extras) > 0 && binary.BigEndian.Uint32(p.extras) != 0)
	}
	return size > c.limits.MaxValueSize
}

func (c *Codec) refuseOversizedPacket(p *packet, req *protocol.Request) {
	if p.operation == opSet {
		c.translate(&packet{operation: opDelete, key: p.key}, req)
		req.Reply, req.Rejected = replyTooLarge, true
		return
	}
	req.Command = &metaSetCommand.Command
	reject(req, replyTooLarge)
}

func (c *Codec) translate(p *packet, req *protocol.Request) {
	switch p.operation {
	case opGet, opGetAndTouch:
		if isText(p.key) {
			c.translateRetrieval(p, req)
		} else {
			c.translateToMeta(p, req)
		}
	case opFlush:
		line := append(c.scratch[:0], flushCommand.Name...)
		if len(p.extras) > 0 {
			line = appendSigned(line, exptimeOf(p.extras))
		}
		c.finishWire(req, line)
		c.splitWords(req.Wire)
		req.Action, req.Command, req.Args = protocol.Special, &flushCommand.Command, c.words
	case opStat:
		if c.words = append(c.words, []byte(statisticsCommand.Name)); len(p.key) > 0 {
			c.words = append(c.words, p.key)
		}
		req.Command, req.Args = &statisticsCommand.Command, c.words
		c.parseStatistics(req)
	case opNoOp:
		req.Command = &metaNoOpCommand.Command
		answer(req, replyNoOp)
	case opVersion:
		req.Command = &binaryVersionCommand
		answer(req, replyVersion)
	case opQuit:
		req.Action, req.Command, req.Reply = protocol.Close, &quitCommand.Command, replyOK
	case opMechanisms:
		req.Action, req.Command = protocol.Special, &mechanismsCommand
	case opLogIn:
		c.words = append(c.words, p.key, p.value)
		req.Action, req.Command, req.Args = protocol.Special, &saslCommand, c.words
	default:
		c.translateToMeta(p, req)
	}
}

// translateRetrieval prefers gets and gats to mg, since they take no item's lease.
func (c *Codec) translateRetrieval(p *packet, req *protocol.Request) {
	cmd := getsCommand
	if p.operation == opGetAndTouch {
		cmd = gatsCommand
	}
	line := append(c.scratch[:0], cmd.Name...)
	if cmd == gatsCommand {
		line = appendSigned(line, exptimeOf(p.extras))
	}
	keyAt := len(line) + len(" ")
	c.finishWire(req, appendWord(line, p.key))
	line = req.Wire
	if c.words = append(c.words, line[:len(cmd.Name)]); cmd == gatsCommand {
		c.words = append(c.words, line[len(cmd.Name)+1:keyAt-1])
	}
	c.words = append(c.words, line[keyAt:keyAt+len(p.key)])
	req.Action, req.Command, req.Args, req.Keys = protocol.Forward, &cmd.Command, c.words, c.words[len(c.words)-1:]
}

// translateToMeta serves the writes, since only meta commands take and give a CAS
// token with each, and the reads of keys that a line cannot hold.
func (c *Codec) translateToMeta(p *packet, req *protocol.Request) {
	cmd, key, encoded := metaCommandFor(p.operation), p.key, !isText(p.key)
	line := append(append(c.scratch[:0], cmd.Name...), ' ')
	if encoded {
		key = nameable(key)
		line = base64.StdEncoding.AppendEncode(line, key)
	} else {
		line = append(line, key...)
	}
	line = p.appendFlags(line)
	if encoded {
		line = append(line, " b"...)
	}
	length := len(line) + len(crlf)
	if cmd == metaSetCommand {
		line = append(append(line, crlf...), p.value...)
	}
	c.finishWire(req, line)
	c.splitWords(req.Wire[:length])
	words := len(c.words)
	if c.words = append(c.words, key); !encoded {
		req.Keys = c.words[1:2]
	} else {
		req.Keys = c.words[words:]
	}
	req.Action, req.Args = protocol.Forward, c.words[:words:words]
	req.Command = cmd.variant(MetaFlags(req.Args))
}

func metaCommandFor(op operation) *command {
	switch {
	case op.stores():
		return metaSetCommand
	case op == opDelete:
		return metaDeleteCommand
	case op == opIncrement, op == opDecrement:
		return metaCountCommand
	}
	return metaGetCommand
}

// appendFlags appends all that follows the key on a meta command's line.
func (p *packet) appendFlags(line []byte) []byte {
	switch p.operation {
	case opGet:
		return append(line, " v f c"...)
	case opGetAndTouch:
		return appendFlag(append(line, " v f c"...), 'T', uint64(exptimeOf(p.extras)))
	case opTouch:
		return appendFlag(append(line, " f c"...), 'T', uint64(exptimeOf(p.extras)))
	case opIncrement, opDecrement:
		line = appendFlag(append(line, " v c"...), 'D', binary.BigEndian.Uint64(p.extras))
		if expiry := p.extras[16:]; binary.BigEndian.Uint32(expiry) != dontCreate {
			line = appendFlag(appendFlag(line, 'J', binary.BigEndian.Uint64(p.extras[8:])), 'N', uint64(exptimeOf(expiry)))
		}
	case opSet, opAdd, opReplace, opAppend, opPrepend:
		if line = append(appendUnsigned(line, uint64(len(p.value))), " c"...); len(p.extras) > 0 {
			line = appendUnlessZero(line, 'F', uint64(binary.BigEndian.Uint32(p.extras)))
			exptime := exptimeOf(p.extras[4:])
			if line = appendUnlessZero(line, 'T', uint64(exptime)); exptime != 0 && p.operation != opAdd {
				line = append(line, " "+cacheTTLFlag...)
			}
		}
	}
	return appendUnlessZero(append(line, p.mode()...), 'C', p.token)
}

// mode follows memcached, in which a token makes an add or a replace a plain cas.
func (p *packet) mode() string {
	switch op := p.operation; {
	case op == opAdd && p.token == 0:
		return " ME"
	case op == opReplace && p.token == 0:
		return " MR"
	case op == opAppend:
		return " MA"
	case op == opPrepend:
		return " MP"
	case op == opDecrement:
		return " MD"
	}
	return ""
}

func appendUnlessZero(line []byte, letter byte, n uint64) []byte {
	if n == 0 {
		return line
	}
	return appendFlag(line, letter, n)
}

// exptimeOf reads an expiry, which has no sign here but has one in text.
func exptimeOf(field []byte) int32 { return int32(min(binary.BigEndian.Uint32(field), math.MaxInt32)) }

// keptOfLongKey leaves room, within what base64 can name, for a NUL and a digest.
const keptOfLongKey = maxKeyLength/4*3 - 1 - sha256.Size

// nameable shortens a key that no meta command could name. Its start stays, for
// whatever goes by prefix.
func nameable(key []byte) []byte {
	if IsNameable(key) {
		return key
	}
	digest := sha256.Sum256(key)
	return slices.Concat(key[:keptOfLongKey], []byte{0}, digest[:])
}
