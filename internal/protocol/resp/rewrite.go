package resp

import (
	"bytes"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Rename returns req with name's keys in place of its own, or nil if that is not safe.
func Rename(req *protocol.Request, name func(key []byte) []byte) []byte {
	args := req.RenamedArgs(name)
	if args == nil || req.Command.Is(protocol.KeepsNames) {
		return nil
	}
	return AppendCommand(nil, args...)
}

// An expirySpec finds a command's expiry: the word that gives its form, and the
// number. The number's position is zero if there is none that may be changed.
type expirySpec func(req *protocol.Request) (form timeForm, word, number int)

// A timeForm is one of the ways to give Redis an expiry.
type timeForm struct {
	unit     time.Duration
	absolute bool   // counted from the Unix epoch
	inMillis string // the word for the same in milliseconds
}

var timeOptions = map[string]timeForm{
	"ex": {time.Second, false, "PX"}, "px": {time.Millisecond, false, "PX"},
	"exat": {time.Second, true, "PXAT"}, "pxat": {time.Millisecond, true, "PXAT"},
}

// psetexIn is for a command that differs from PSETEX in no more than its unit.
func psetexIn(unit time.Duration) expirySpec {
	return func(*protocol.Request) (timeForm, int, int) { return timeForm{unit, false, "PSETEX"}, 0, 2 }
}

// optionFrom is for options that begin at argument first, and perKey later for each
// key. It finds nothing beside a second expiry, or an option that may take a lock.
func optionFrom(first, perKey int) expirySpec {
	return func(req *protocol.Request) (form timeForm, word, number int) {
		for i := first + perKey*len(req.Keys); i < len(req.Args); i++ {
			option := strings.ToLower(string(req.Args[i]))
			switch found, isTime := timeOptions[option]; {
			case isTime && number == 0 && i+1 < len(req.Args):
				form, word, number = found, i, i+1
				i++
			case option == "fields":
				return form, word, number
			case option != "xx" && option != "fxx" && option != "get":
				return timeForm{}, 0, 0
			}
		}
		return form, word, number
	}
}

// maxTime keeps clear of overflow, which is for the server to refuse.
const maxTime = 1 << 50

// ShortenTTL returns a protocol.CacheTTL with less to live, or nil for no change. It
// counts in milliseconds, so that even a TTL of a few seconds can be spread.
func ShortenTTL(req *protocol.Request, by protocol.Cut) []byte {
	form, word, number := lookUp(req.Args[0]).expiry(req)
	given, ok := parseInt(req.Args[number])
	if !ok || given < 1 || given > maxTime {
		return nil
	}
	millis := given * form.unit.Milliseconds()
	ttl := millis
	if form.absolute {
		ttl -= time.Now().UnixMilli()
	}
	cut := by(ttl, 1)
	if cut == 0 {
		return nil
	}
	args := slices.Clone(req.Args)
	args[word], args[number] = []byte(form.inMillis), strconv.AppendInt(nil, millis-cut, 10)
	return AppendCommand(nil, args...)
}

// capScript shortens the life of its keys to the given milliseconds.
const capScript = `for _, key in ipairs(KEYS) do
  local ttl = redis.call('PTTL', key)
  if ttl == -1 or ttl > tonumber(ARGV[1]) then redis.call('PEXPIRE', key, ARGV[1]) end
end
return 0`

var cappedWrite = &protocol.Command{Name: "exec"}

// CapTTL returns a transaction of a write and a cap on its keys' lives. That covers
// every way to set, lengthen or remove an expiry, and a connection that breaks leaves
// both or neither.
func CapTTL(write *protocol.Request, limit time.Duration) protocol.Request {
	wire := append(AppendCommand(nil, "MULTI"), write.Wire...)
	wire = AppendScript(wire, "EVAL", capScript, write.Keys, strconv.AppendInt(nil, limit.Milliseconds(), 10))
	return protocol.Request{Command: cappedWrite, Keys: write.Keys, Wire: AppendCommand(wire, "EXEC"), Prelude: 3}
}

// CappedReply takes the array that answers CapTTL's transaction, and returns the
// write's part or, if the cap failed, the cap's.
func CappedReply(reply []byte) (_ []byte, failed bool) {
	var write protocol.Exchange
	reply = bytes.TrimPrefix(reply, []byte("*2\r\n"))
	end, _, _ := new(Codec).Scan(&write, reply) // the pool has checked it
	if string(reply[end:]) != ":0\r\n" && !write.Failed {
		return reply[end:], true
	}
	return reply[:end], write.Failed
}
