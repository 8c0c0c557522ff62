package store

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"
	"unsafe"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

type memcached struct{ *memcache.Codec }

func meta(decode decoder, command string, key []byte, flags string) Request {
	return Request{Wire: metaLine(nil, command, key, flags, 0), Shape: protocol.Meta, decode: decode}
}

// metaLine appends to dst, and leaves room for a data block of the given size.
func metaLine(dst []byte, command string, key []byte, flags string, size int) []byte {
	return memcache.AppendMetaLine(slices.Grow(dst, len(command)+len(key)+len(flags)+size+len(" \r\n\r\n")), command, key, flags)
}

// metaWords builds the end of a meta command's line. Every write of a replicated pool
// needs several, so it does without fmt.
type metaWords []byte

const usualMetaWords = 64

func (w metaWords) signed(prefix string, n int64) metaWords {
	return strconv.AppendInt(append(w, prefix...), n, 10)
}

func (w metaWords) token(token Token) metaWords {
	return strconv.AppendUint(append(w, " C"...), uint64(token), 10)
}

// text is valid until w changes. A conversion would allocate for more than 32 bytes.
func (w metaWords) text() string { return unsafe.String(unsafe.SliceData(w), len(w)) }

// metaRead is an mg of a client's key. Its flags must include c.
func metaRead(decode decoder, key []byte, flags string) Request {
	request := meta(decode, "mg", key, flags)
	request.clientKey = key
	return request
}

func metaSwap(key []byte, token Token, flags string, value []byte) Request {
	words := make(metaWords, 0, usualMetaWords).signed(" ", int64(len(value))).token(token)
	return metaStore(nil, key, append(words, flags...), value)
}

// metaStore words an ms in room.
func metaStore(room, key []byte, words metaWords, value []byte) Request {
	line := metaLine(room[:0], "ms", key, words.text(), len(value))
	return Request{Wire: append(append(line, value...), "\r\n"...), Shape: protocol.Meta, decode: metaSwapped}
}

func metaSwapped(reply []byte) Reply {
	switch string(reply) {
	case "HD\r\n":
		return Reply{Outcome: Stored}
	case "EX\r\n", "NF\r\n":
		return Reply{Outcome: Conflict}
	}
	return unexpected(reply)
}

var (
	memcachedStored  = oneOf(map[string]Outcome{"STORED\r\n": Stored, "NOT_STORED\r\n": Conflict, "EXISTS\r\n": Conflict, "NOT_FOUND\r\n": Conflict})
	memcachedFlushed = oneOf(map[string]Outcome{"OK\r\n": Deleted})
	metaDeleted      = oneOf(map[string]Outcome{"HD\r\n": Deleted, "NF\r\n": Deleted, "EX\r\n": Conflict})
)

// metaItem reads the reply to an mg. A placeholder is one of memcached's leases.
func metaItem(reply []byte) Reply {
	item, ok := memcache.ParseMetaItem(reply)
	if !ok {
		return unexpected(reply)
	}
	return replyOf(&item)
}

func replyOf(item *memcache.MetaItem) Reply {
	r := Reply{Outcome: Found, Item: Item{Value: item.Value, Flags: uint32(item.Flags), Token: Token(item.CAS)}}
	switch {
	case !item.Found:
		r.Outcome = Absent
	case item.Won:
		r.Outcome = Claimed
	case item.Leased:
		r.Outcome = Pending
	}
	return r.withTTL(item.TTL, time.Second)
}

// exptime rounds a TTL down to seconds.
func exptime(ttl time.Duration) int64 {
	switch seconds := int64(ttl / time.Second); {
	case ttl == Forever:
		return 0
	case seconds > memcache.MaxRelativeExptime:
		return min(time.Now().Unix()+seconds, math.MaxInt32)
	default:
		return seconds
	}
}

func add(key []byte, item Item) Request {
	wire := fmt.Appendf(nil, "add %s %d %d %d\r\n%s\r\n", key, item.Flags, exptime(item.TTL), len(item.Value), item.Value)
	return Request{Wire: wire, decode: memcachedStored}
}

func (memcached) Get(key []byte) Request {
	return Request{Wire: fmt.Appendf(nil, "gets %s\r\n", key), Shape: protocol.NamedItems, keys: [][]byte{key}, decode: retrieved}
}

func retrieved(reply []byte) Reply {
	line, rest, _ := bytes.Cut(reply, []byte("\r\n"))
	if len(rest) == 0 {
		return Reply{Outcome: Absent}
	}
	token, _ := strconv.ParseUint(string(line[bytes.LastIndexByte(line, ' ')+1:]), 10, 64)
	return Reply{Outcome: Found, Item: Item{Value: bytes.TrimSuffix(rest, []byte("\r\nEND\r\n")), Token: Token(token)}}
}

func (memcached) PutIf(key []byte, old Item, value []byte, ttl time.Duration) Request {
	if old.Value == nil {
		return add(key, Item{Value: value, TTL: ttl})
	}
	return Request{Wire: fmt.Appendf(nil, "cas %s 0 %d %d %d\r\n%s\r\n", key, exptime(ttl), len(value), old.Token, value), decode: memcachedStored}
}

// AddNumber adds one second for rounding up, and one because the clock may be about to tick.
func (memcached) AddNumber(key []byte, number uint32, ttl time.Duration) Request {
	return add(key, Item{Flags: number, TTL: ttl + 2*time.Second})
}

func (memcached) GetNumber(key []byte) Request { return meta(metaItem, "mg", key, " f") }
func (memcached) TTL(key []byte) Request       { return metaRead(metaItem, key, " t c") }

func (memcached) Delete(key []byte) Request {
	return Request{Wire: slices.Concat([]byte("delete "), key, []byte("\r\n")), decode: deleted}
}

func (memcached) Purge(keys []string) (requests []Request) {
	for _, key := range keys {
		requests = append(requests, meta(metaDeleted, "md", []byte(key), ""))
	}
	return requests
}

func (memcached) Flush() Request {
	return Request{Wire: []byte("flush_all\r\n"), decode: memcachedFlushed}
}

func (memcached) ShortenTTL(op *stage.Op, by protocol.Cut) []byte {
	return memcache.ShortenTTL(op.Parsed(), by)
}

func (memcached) Divert(env stage.Env, op *stage.Op, name func([]byte) []byte, limit time.Duration) (*stage.Op, func(stage.Result) stage.Result) {
	renamed := env.Derive(op, memcache.Rename(op.Parsed(), name, limit))
	return renamed, func(result stage.Result) stage.Result {
		if result.Err == nil && !result.Failed {
			result.Reply = memcache.RestoreKey(result.Reply, op.Parsed(), renamed.Keys[0])
		}
		return result
	}
}
