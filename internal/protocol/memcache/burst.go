package memcache

import (
	"encoding/binary"
	"iter"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// The binary protocol's multi-get is a burst of quiet gets. Those that have arrived
// together become one gets, which costs the proxy and the servers less.

// maxBurst is the most keys that the proxy asks for without pacing.
const maxBurst = 128

// parseBurst reads the quiet gets at the start of in, and returns their size, or zero if
// there are not two.
func (c *Codec) parseBurst(in []byte, req *protocol.Request) (size int) {
	line, keys := append(c.scratch[:0], getsCommand.Name...), 0
	for ; keys < min(maxBurst, c.limits.MaxArguments); keys++ {
		key := joinableKey(in[size:])
		if key == nil {
			break
		}
		line, size = appendWord(line, key), size+headerSize+len(key)
	}
	if keys < 2 {
		return 0
	}
	c.finishWire(req, line)
	c.words, line = append(c.words, req.Wire[:len(getsCommand.Name)]), req.Wire[len(getsCommand.Name):]
	for at := 0; at < size; {
		length := int(in[at+3])
		c.words, line, at = append(c.words, line[1:1+length]), line[1+length:], at+headerSize+length
	}
	req.Action, req.Command, req.Args, req.Keys, req.Echo = protocol.Forward, &getsCommand.Command, c.words, c.words[1:], in[:size]
	return size
}

// joinableKey returns nil unless in starts with a whole quiet get that no fault of its
// own will stop, and whose key a gets can name.
func joinableKey(in []byte) []byte {
	if len(in) < headerSize || in[0] != requestMagic || opcodes[in[1]].operation != opGet || !opcodes[in[1]].quiet {
		return nil
	}
	length := int(binary.BigEndian.Uint16(in[2:]))
	if length == 0 || length > min(maxKeyLength, len(in)-headerSize) || in[4] != 0 || binary.BigEndian.Uint32(in[8:]) != uint32(length) {
		return nil
	}
	if key := in[headerSize:][:length]; isText(key) && !protocol.IsReserved(key) && !protocol.IsVersioned(key) {
		return key
	}
	return nil
}

// Tickets gives that of each key, given the Echo of a binary request that has several.
func Tickets(burst []byte) iter.Seq2[int, Ticket] {
	return func(yield func(int, Ticket) bool) {
		for i := 0; len(burst) > 0; i++ {
			ticket, end := Ticket{Opcode: burst[1], Opaque: binary.BigEndian.Uint32(burst[12:])}, headerSize+int(burst[3])
			if opcodes[ticket.Opcode].echoesKey {
				ticket.Echo = burst[headerSize:end]
			}
			if burst = burst[end:]; !yield(i, ticket) {
				return
			}
		}
	}
}
