package store

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A Dialect is the store in one protocol. It is safe for concurrent use.
type Dialect interface {
	// Get gives Found, with a value and perhaps a token, or Absent. It and PutIf need no
	// meta command, which a server may lack. Get runs only through Request.Do, or through the stages.
	Get(key []byte) Request
	// PutIf stores a value for ttl, if the key is still as Get had it. It gives Stored or
	// Conflict. A key that was Absent has the zero Item.
	PutIf(key []byte, old Item, value []byte, ttl time.Duration) Request
	// Add stores a value for ttl. It gives Stored, or Conflict if the key is taken.
	Add(key, value []byte, ttl time.Duration) Request
	// Touch sets a key's expiry. It gives Stored or Absent.
	Touch(key []byte, ttl time.Duration) Request
	// AddNumber stores an item that holds only a number, for at least ttl. It gives
	// Stored, or Conflict if the key is taken.
	AddNumber(key []byte, number uint32, ttl time.Duration) Request
	// GetNumber gives Found, with that number as Flags, or Absent.
	GetNumber(key []byte) Request
	// TTL gives a key's expiry, or Absent.
	TTL(key []byte) Request
	// Delete gives Deleted.
	Delete(key []byte) Request
	// Purge returns the requests that delete clients' keys, whatever their names and
	// sizes. Each gives Deleted.
	Purge(keys []string) []Request
	// Flush empties the store, and gives Deleted.
	Flush() Request
	// Records returns a way to keep replies for ttl, for one goroutine.
	Records(ttl time.Duration) Records

	// ShortenTTL returns a protocol.CacheTTL with less to live, or nil for no change.
	ShortenTTL(op *stage.Op, by protocol.Cut) []byte
	// Divert returns op with name's keys in place of its own, none of which will then
	// live for longer than limit, or nil if that is not safe. restore turns a reply to
	// that into the reply to op. memcached takes a limit of zero for none.
	Divert(env stage.Env, op *stage.Op, name func(key []byte) []byte, limit time.Duration) (diverted *stage.Op, restore func(stage.Result) stage.Result)

	LookAside

	// These are as in protocol.Codec.
	Heartbeat() []byte
	AppendError(dst []byte, kind protocol.ErrorKind, message string) []byte
}

// The methods of a Codec that the dialects use keep no state.
var (
	respCodec     = resp.NewCodec(protocol.Limits{})
	memcacheCodec = memcache.NewCodec(protocol.Limits{})
)

// For returns a protocol's dialect.
func For(name protocol.Name) Dialect {
	if name == protocol.Memcached {
		return memcached{memcacheCodec}
	}
	return redis{respCodec}
}

// IsMiss reports whether op is a protocol.Get of one key, and found no value.
func IsMiss(op *stage.Op, result stage.Result) bool {
	switch string(result.Reply) {
	case "$-1\r\n", "*1\r\n$-1\r\n", "_\r\n", "*1\r\n_\r\n", "END\r\n":
		return op.Command.Is(protocol.Get)
	}
	return false
}

// IsPersonal reports whether a reply is for one reader alone, as one with a lease is.
func IsPersonal(result stage.Result) bool { return memcache.IsLeased(result.Reply) }

// A Miss is a read of one key, and its reply.
type Miss struct {
	Op     *stage.Op
	Result stage.Result
}

// Misses takes the reply to a protocol.Get of the shape protocol.Items, and returns
// what the keys that it lacks would have given one by one.
func Misses(env stage.Env, op *stage.Op, result stage.Result) (misses []Miss) {
	exchange := protocol.Exchange{Shape: protocol.Items, Keys: len(op.Keys)}
	_, _, _ = respCodec.Scan(&exchange, result.Reply) // the pool has checked it
	items := result.Reply[exchange.Head:]
	for i, size := range exchange.Sizes {
		if item := items[:size]; IsMiss(op, stage.Result{Reply: item}) {
			one := env.Derive(op, respCodec.AppendSubset(nil, op.Parsed(), []int{i}))
			misses = append(misses, Miss{one, stage.Result{Reply: append(respCodec.AppendItemsHead(nil, 1), item...)}})
		}
		items = items[size:]
	}
	return misses
}
