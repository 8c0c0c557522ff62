package stampede

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// maxRedisTime keeps clear of overflow, which is for the server to refuse.
const maxRedisTime = 1 << 50

func storesTTL(command *protocol.Command) bool {
	switch command.Name {
	case "set", "setex", "psetex", "msetex", "hsetex", "replace", "cas":
		return true
	}
	return false
}

// jitter returns op with a shorter TTL, or op itself.
func (g *guard) jitter(op *stage.Op) *stage.Op {
	shorten := shortenRedis
	if op.Pool.Protocol == protocol.Memcached {
		shorten = shortenMemcached
	}
	wire := shorten(op, g.TTLJitter, time.Now())
	if wire == nil {
		return op
	}
	g.counters.jittered++
	return g.env.Derive(op, wire)
}

// randomCut returns what to take off a TTL so as to leave at least floor.
func randomCut(ttl, floor int64, share float64) int64 {
	if ttl <= floor {
		return 0
	}
	return rand.Int64N(min(int64(float64(ttl)*share), ttl-floor) + 1)
}

// shortenMemcached rewrites "set <key> <flags> <exptime> ...", or returns nil.
// The parser has left single spaces between the words.
func shortenMemcached(op *stage.Op, share float64, now time.Time) []byte {
	exptime, err := strconv.ParseInt(string(op.Args[3]), 10, 32)
	ttl := exptime
	if exptime > memcache.MaxRelativeExptime {
		ttl -= now.Unix() + 1
	}
	cut := randomCut(ttl, 2, share)
	if err != nil || cut == 0 {
		return nil
	}
	at := len(op.Args[0]) + len(op.Args[1]) + len(op.Args[2]) + 3
	return slices.Concat(op.Wire[:at], strconv.AppendInt(nil, exptime-cut, 10), op.Wire[at+len(op.Args[3]):])
}

// A timeForm is one of the ways to give Redis an expiry.
type timeForm struct {
	millis   int64  // in one unit
	absolute bool   // counted from the Unix epoch
	inMillis string // the word for the same in milliseconds
}

var (
	timeOptions = map[string]timeForm{
		"ex": {1000, false, "PX"}, "px": {1, false, "PX"},
		"exat": {1000, true, "PXAT"}, "pxat": {1, true, "PXAT"},
	}
	timeCommands = map[string]timeForm{"setex": {1000, false, "PSETEX"}, "psetex": {1, false, "PSETEX"}}
)

// shortenRedis rewrites a command in milliseconds, so that even a TTL of a few
// seconds is spread, or returns nil.
func shortenRedis(op *stage.Op, share float64, now time.Time) []byte {
	form, isCommand := timeCommands[op.Command.Name]
	word, number := 0, 2
	if !isCommand {
		if form, word = findTimeOption(op); word == 0 {
			return nil
		}
		number = word + 1
	}
	// Redis refuses a plus sign and leading zeros, which ParseInt takes.
	given, err := strconv.ParseInt(string(op.Args[number]), 10, 64)
	if err != nil || op.Args[number][0] < '1' || given > maxRedisTime {
		return nil
	}
	millis := given * form.millis
	ttl := millis
	if form.absolute {
		ttl -= now.UnixMilli()
	}
	cut := randomCut(ttl, 1, share)
	if cut == 0 {
		return nil
	}
	args := slices.Clone(op.Args)
	args[word], args[number] = []byte(form.inMillis), strconv.AppendInt(nil, millis-cut, 10)
	return resp.AppendCommand(nil, args...)
}

// findTimeOption returns the position of a command's one expiry option. That is
// zero if it has none, or several, or any option not known to be harmless.
func findTimeOption(op *stage.Op) (form timeForm, position int) {
	first := 3 // SET key value
	switch op.Command.Name {
	case "msetex":
		first = 2 + 2*len(op.Keys)
	case "hsetex":
		first = 2
	}
	for i := first; i < len(op.Args); i++ {
		option := strings.ToLower(string(op.Args[i]))
		switch found, isTime := timeOptions[option]; {
		case isTime && position == 0 && i+1 < len(op.Args):
			form, position = found, i
			i++
		case option == "fields":
			return form, position
		case option != "xx" && option != "fxx" && option != "get":
			return timeForm{}, 0
		}
	}
	return form, position
}
