package memcache

import (
	"bytes"
	"encoding/base64"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
)

const (
	// memcached's own bounds: on the words of a line, and on O with its token.
	maxMetaWords    = 19
	maxOpaqueLength = 32

	// With one of these an mg may change or create the item.
	writingFlags = "ENRT"
	// With one of these its reply depends on more than the item's value, or it asks
	// not to count as a use.
	unrepeatableFlags = "Chltu"
	// cacheTTLFlag marks an ms that stands for a binary set or replace, whose TTL may be
	// shortened as a text one's is. memcached leaves the flag to proxies, and a client's
	// own is never passed on.
	cacheTTLFlag = "P"
)

// Replies in memcached's own words.
var (
	replyDuplicateFlag = []byte("CLIENT_ERROR duplicate flag\r\n")
	replyInvalidFlag   = []byte("CLIENT_ERROR invalid flag\r\n")
	replyBadFlag       = []byte("CLIENT_ERROR invalid or duplicate flag\r\n")
	replyBadToken      = []byte("CLIENT_ERROR bad token in command line format\r\n")
	replyBadKey        = []byte("CLIENT_ERROR error decoding key\r\n")
	replyModeLength    = []byte("CLIENT_ERROR incorrect length for M token\r\n")
	replyBadInitial    = []byte("CLIENT_ERROR invalid numeric initial value\r\n")
	replyBadMetaDelta  = []byte("CLIENT_ERROR invalid numeric delta value\r\n")
	replyLongOpaque    = []byte("CLIENT_ERROR opaque token too long\r\n")
	replyManyFlags     = []byte("CLIENT_ERROR options flags too long\r\n")
	replyManyGetFlags  = []byte("CLIENT_ERROR options flags are too long\r\n")
	replyBadSetMode    = []byte("CLIENT_ERROR invalid mode for ms M token\r\n")
	replyBadCountMode  = []byte("CLIENT_ERROR invalid mode for ma M token\r\n")
)

var replyDebugKey = []byte("CLIENT_ERROR me cannot show a key that holds a line feed\r\n")

// metaRules is what one meta command makes of its flags.
type metaRules struct {
	// heeded are the flags that reach the backend. memcached checks the others and
	// ignores them, but for q, which would leave a request without its one reply.
	heeded string
	// variants has the command under each set of traits that flags can give it.
	variants []protocol.Command
}

func metaRow(name string, syntax syntax, heeded string, traits protocol.Traits) command {
	rules := &metaRules{heeded: heeded}
	for _, added := range []protocol.Traits{0, protocol.Repeatable, protocol.Write, protocol.CacheTTL} {
		variant := protocol.Command{Name: name, Traits: traits | added | protocol.ShowsTokens, Shape: protocol.Meta, Verb: verb.Meta}
		terse := variant
		terse.Traits |= protocol.Terse
		rules.variants = append(rules.variants, variant, terse)
	}
	return command{Command: rules.variants[0], syntax: syntax, minWords: 2, maxWords: anyNumber, meta: rules}
}

// variant returns the command as the given flags make it.
func (cmd *command) variant(flags [][]byte) *protocol.Command {
	traits := cmd.Traits
	if hasAnyFlag(flags, writingFlags) {
		traits |= protocol.Write
	}
	if traits&protocol.Write == 0 && !hasAnyFlag(flags, unrepeatableFlags) {
		traits |= protocol.Repeatable
	}
	if cmd.syntax == metaStorage && hasAnyFlag(flags, cacheTTLFlag) && hasAnyFlag(flags, "T") {
		traits |= protocol.CacheTTL
	}
	if hasAnyFlag(flags, "q") {
		traits |= protocol.Terse
	}
	variants := cmd.meta.variants
	return &variants[slices.IndexFunc(variants, func(v protocol.Command) bool { return v.Traits == traits })]
}

// parseMeta reads an mg, md or ma.
func (c *Codec) parseMeta(cmd *command, req *protocol.Request) {
	if fault := checkMetaLength(cmd, req.Args); fault != nil {
		reject(req, fault)
		return
	}
	wire, fault := c.parseFlags(cmd, req, 0)
	if fault != nil {
		reject(req, fault)
		return
	}
	c.finishWire(req, wire)
}

func checkMetaLength(cmd *command, words [][]byte) (fault []byte) {
	switch {
	case len(words[1]) > maxKeyLength:
		return replyBadFormat
	case len(words) <= maxMetaWords:
		return nil
	case cmd.Is(protocol.Lookup):
		return replyManyGetFlags
	}
	return replyManyFlags
}

// parseMetaStorage reads an ms and its data block, and returns the bytes to consume.
// Once the size is known, a refused block is dropped rather than read as commands.
func (c *Codec) parseMetaStorage(state *protocol.ParseState, cmd *command, in []byte, length int, req *protocol.Request) int {
	if fault := checkMetaLength(cmd, req.Args); fault != nil {
		reject(req, fault)
		return length
	}
	size, sized := int32(0), false
	if len(req.Args) > 2 {
		size, sized = c.dataSize(req.Args[2])
	}
	if !sized {
		reject(req, replyBadFormat)
		return length
	}
	block := int(size) + len(crlf)
	wire, fault := c.parseFlags(cmd, req, size)
	switch {
	case fault != nil:
		state.Discard = block
		reject(req, fault)
		return length
	case c.oversized(size, length):
		state.Discard = block
		req.Command, req.Reply, req.Rejected = &metaDeleteCommand.Command, replyTooLarge, true
		c.scratch = AppendMetaLine(c.scratch[:0], "md", req.Keys[0], "")
		req.Wire = c.scratch
		return length
	}
	end, ok := checkBlock(state, in, length, length+block, req)
	if ok {
		c.finishWire(req, append(append(wire, crlf...), in[length:end-len(crlf)]...))
	} else {
		req.Keys = nil
	}
	return end
}

// parseFlags checks a line's key and flags in memcached's order. If all is well it
// readies req, and returns the line for the backend, less its CRLF.
func (c *Codec) parseFlags(cmd *command, req *protocol.Request, size int32) (wire, fault []byte) {
	keys, flags := req.Args[1:2], MetaFlags(req.Args)
	wire = append(c.scratch[:0], cmd.Name...)
	if FindFlag(flags, 'b') < 0 {
		wire = appendWord(wire, keys[0])
	} else {
		keys = [][]byte{decodeKey(keys[0])}
		wire = base64.StdEncoding.AppendEncode(append(wire, ' '), keys[0])
	}
	if cmd.syntax == metaStorage {
		wire = appendSigned(wire, size)
	}

	// An mg echoes a key unencoded unless ms stored it, and a line feed would split
	// the reply in two. Package memcachecmd adds the echo instead.
	ownEcho := cmd.Is(protocol.Lookup) && FindFlag(flags, 'k') >= 0 && bytes.IndexByte(keys[0], '\n') >= 0
	for i, flag := range flags {
		letter, start := flag[0], len(wire)
		if letter > '~' || FindFlag(flags[:i], letter) >= 0 {
			fault = replyDuplicateFlag
			break
		}
		var complaint []byte
		if wire, complaint = c.appendCheckedFlag(wire, flag); letter == 'b' && keys[0] == nil {
			complaint = replyBadKey
		}
		if complaint != nil && (fault == nil || letter != 'F') { // F has no words of its own
			fault = complaint
		}
		if bytes.Equal(complaint, replyInvalidFlag) {
			break
		}
		if strings.IndexByte(cmd.meta.heeded, letter) < 0 || letter == 'k' && ownEcho {
			wire = wire[:start]
		}
	}
	if fault != nil && cmd.syntax == meta && cmd.Is(protocol.Write) {
		fault = replyBadFlag
	}
	if fault == nil {
		fault = checkTokens(cmd, flags)
	}
	if fault != nil {
		return nil, fault
	}
	req.Action, req.Command, req.Keys = protocol.Forward, cmd.variant(flags), keys
	if ownEcho {
		req.Action = protocol.Special
	}
	return wire, nil
}

// appendCheckedFlag appends a flag in canonical form. E and x are newer than some
// servers, which refuse them in one reply.
func (c *Codec) appendCheckedFlag(wire, flag []byte) (_, fault []byte) {
	letter, token := flag[0], flag[1:]
	mask, fault := uint64(math.MaxUint64), replyBadToken
	switch letter {
	case 'b', 'c', 'f', 'h', 'k', 'l', 'q', 's', 't', 'u', 'v', 'x', 'I', 'L', 'P':
		return append(wire, ' ', letter), nil
	case 'M':
		if len(token) != 1 {
			return wire, replyModeLength
		}
		return appendWord(wire, flag), nil
	case 'O':
		return appendWord(wire, flag), nil
	case 'N', 'R', 'T':
		if seconds, ok := c.signed(token); ok {
			return strconv.AppendInt(append(wire, ' ', letter), int64(seconds), 10), nil
		}
		return wire, fault
	case 'C', 'E':
	case 'F':
		mask, fault = math.MaxUint32, replyBadFormat
	case 'J':
		fault = replyBadInitial
	case 'D':
		fault = replyBadMetaDelta
	default:
		return wire, replyInvalidFlag
	}
	if n, ok := c.unsigned(token, mask); ok {
		return appendFlag(wire, letter, n), nil
	}
	return wire, fault
}

// checkTokens finds the faults that memcached notices only after reading all flags.
func checkTokens(cmd *command, flags [][]byte) (fault []byte) {
	if i := FindFlag(flags, 'M'); i >= 0 {
		switch mode := flags[i][1:]; {
		case cmd.Name == "ms" && !bytes.ContainsAny(mode, "AEPRS"):
			return replyBadSetMode
		case cmd.Name == "ma" && !bytes.ContainsAny(mode, "DI+-"):
			return replyBadCountMode
		}
	}
	if i := FindFlag(flags, 'O'); i >= 0 && len(flags[i]) > maxOpaqueLength {
		return replyLongOpaque
	}
	return nil
}

// parseMetaDebug reads an me, which ignores every word after the key but a first b.
func (c *Codec) parseMetaDebug(req *protocol.Request) {
	if len(req.Args) < 2 || len(req.Args[1]) > maxKeyLength {
		reject(req, replyBadFormat)
		return
	}
	key := req.Args[1]
	if len(req.Args) > 2 && string(req.Args[2]) == "b" {
		key = decodeKey(key)
	}
	switch {
	case key == nil:
		reject(req, replyBadFormat)
	case bytes.IndexByte(key, '\n') >= 0: // the reply may hold it unencoded
		reject(req, replyDebugKey)
	default:
		rest := ""
		if !isText(key) {
			rest = " b" // from 1.6.40, memcached overlooks a b that ends the line
		}
		c.scratch = AppendMetaLine(c.scratch[:0], "me", key, rest)
		req.Action, req.Keys, req.Wire = protocol.Forward, [][]byte{key}, c.scratch
	}
}

// decodeKey returns nil for a bad key. The key gets memory of its own, since a
// stage keeps it beyond the next Parse.
func decodeKey(word []byte) []byte {
	key, err := base64.StdEncoding.AppendDecode(nil, word)
	if err != nil || len(key) == 0 {
		return nil
	}
	return key
}

func appendFlag(dst []byte, letter byte, n uint64) []byte {
	return strconv.AppendUint(append(dst, ' ', letter), n, 10)
}

// MetaFlags returns the flags among the words of a valid meta command.
func MetaFlags(words [][]byte) [][]byte {
	if string(words[0]) == "ms" {
		return words[3:]
	}
	return words[2:]
}

// FindFlag returns the position of the flag with a letter, or -1.
func FindFlag(flags [][]byte, letter byte) int {
	return slices.IndexFunc(flags, func(flag []byte) bool { return flag[0] == letter })
}

func hasAnyFlag(flags [][]byte, letters string) bool {
	return slices.ContainsFunc(flags, func(flag []byte) bool { return strings.IndexByte(letters, flag[0]) >= 0 })
}

// AppendMetaLine appends a meta command's line, with the key in base64 if it needs
// that. rest is what follows the key, and starts with a space unless it is empty.
func AppendMetaLine(dst []byte, name string, key []byte, rest string) []byte {
	dst = append(append(dst, name...), ' ')
	if isText(key) {
		return append(append(append(dst, key...), rest...), crlf...)
	}
	return append(append(base64.StdEncoding.AppendEncode(dst, key), rest...), " b\r\n"...)
}

func isText(key []byte) bool {
	return bytes.IndexByte(key, ' ') < 0 && bytes.IndexByte(key, '\n') < 0 && bytes.IndexByte(key, 0) < 0
}

// IsNameable is false for a key that only the binary protocol can name.
func IsNameable(key []byte) bool {
	if isText(key) {
		return len(key) > 0 && len(key) <= maxKeyLength
	}
	return base64.StdEncoding.EncodedLen(len(key)) <= maxKeyLength
}
