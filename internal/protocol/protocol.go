// Package protocol is the vocabulary that RESP and memcached text share, so
// that routing, pooling and everything above them are written once. Its
// subpackages turn bytes into these types. Nothing here does I/O.
package protocol

import "slices"

// Name identifies a wire protocol, as it is spelled in configuration.
type Name string

// The protocols the proxy speaks.
const (
	Redis     Name = "redis"
	Memcached Name = "memcached"
)

// Limits bound what one request may hold.
type Limits struct {
	MaxValueSize   int // bytes in one value or argument
	MaxRequestSize int // bytes in one whole request
	MaxArguments   int // arguments or keys in one request
}

// Codec is one protocol's syntax. A Codec owns scratch space, so each event
// loop has its own, and a plain get or set allocates nothing.
type Codec interface {
	// Parse reads the request at the start of in into req and returns how many
	// bytes to consume. When req.Action is Incomplete, the caller drops those
	// bytes (usually none) and calls again with the rest once more has arrived.
	// Parse never changes in, and keeps nothing of a connection outside state:
	// a caller that cannot act on a request yet restores state and parses it
	// again later. req borrows from in and from the Codec until the next Parse.
	Parse(state *ParseState, in []byte, req *Request) (consumed int)

	// AppendSubset appends req in wire form, narrowed to the keys at the given
	// ascending positions of req.Keys. req.Command must be one that splits.
	AppendSubset(dst []byte, req *Request, positions []int) []byte

	// Scan reads on in the reply that exchange waits for, and returns how many
	// bytes of in belong to it. It consumes payload as it arrives, so a reply
	// of any size passes in bounded memory; only an unfinished line is left
	// unconsumed. An error means the connection can no longer be trusted.
	Scan(exchange *Exchange, in []byte) (consumed int, done bool, err error)

	// AppendError appends an error reply of the proxy's own making.
	AppendError(dst []byte, kind ErrorKind, message string) []byte

	// AppendItemsHead and AppendItemsTail frame the merged reply to a SplitItems
	// command over the given number of keys.
	AppendItemsHead(dst []byte, keys int) []byte
	AppendItemsTail(dst []byte) []byte

	// AppendMisses appends the reply to a Lookup that finds none of its keys,
	// unless its shape is Meta.
	AppendMisses(dst []byte, shape Shape, keys int) []byte

	// Heartbeat is a request with no effect, whose reply has the shape Pong.
	Heartbeat() []byte

	// AppendMark appends a mark. A connection numbers its marks from zero.
	AppendMark(dst []byte, number uint64) []byte
	// ScanMark reads its answer at the start of in, whole or not at all.
	ScanMark(number uint64, in []byte) (consumed int, answer MarkAnswer)
}

// ErrorKind picks the prefix by which clients classify an error reply.
type ErrorKind uint8

const (
	// ServerError blames the proxy or a backend: ERR, or SERVER_ERROR.
	ServerError ErrorKind = iota
	// ClientError blames the request: ERR, or CLIENT_ERROR.
	ClientError
	// CrossServer refuses keys that live on different servers: CROSSSLOT.
	CrossServer
)

// ReservedPrefix starts the name of every key that the proxy keeps on backends
// for itself. Clients can neither use nor see such keys.
const ReservedPrefix = "__cacheproxy:"

// IsReserved reports whether key is one of the proxy's own.
func IsReserved(key []byte) bool {
	return len(key) >= len(ReservedPrefix) && string(key[:len(ReservedPrefix)]) == ReservedPrefix
}

// HasAnyPrefix reports whether text starts with one of the prefixes.
func HasAnyPrefix(text []byte, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool {
		return len(text) >= len(prefix) && string(text[:len(prefix)]) == prefix
	})
}
