package simulation

import (
	"fmt"
	"regexp"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A dialect is how clients say things in one protocol. Where there are several
// ways, they all have the same effect.
type dialect struct {
	protocol    protocol.Name
	newCodec    func() protocol.Codec
	wipe, wiped string // a request to empty a server, and its reply
	reads       func(key string) []string
	deletes     func(key string) []string
	// write takes a ttl of 0 for none. A hash gets none.
	write func(key, value string, ttl time.Duration) string
	// found matches the reply to a read, and captures the value if it hit.
	found *regexp.Regexp
}

var limits = protocol.Limits{MaxValueSize: 1 << 20, MaxRequestSize: 1 << 20, MaxArguments: 1 << 10}

// hashKey is a hash of one field in Redis. The other keys are strings.
const hashKey = "h"

var keys = []string{"a", hashKey}

var redisDialect = &dialect{
	protocol: protocol.Redis,
	newCodec: func() protocol.Codec { return resp.NewCodec(limits) },
	wipe:     testbed.Command("FLUSHALL", "SYNC") + testbed.Command("SCRIPT", "FLUSH", "SYNC"),
	wiped:    "+OK\r\n+OK\r\n",
	reads: func(key string) []string {
		if key == hashKey {
			return []string{testbed.Command("HGET", key, "f"), testbed.Command("HVALS", key)}
		}
		return []string{testbed.Command("GET", key), testbed.Command("MGET", key)}
	},
	deletes: func(key string) []string {
		return []string{testbed.Command("DEL", key), testbed.Command("EXPIRE", key, "0")}
	},
	write: func(key, value string, ttl time.Duration) string {
		switch {
		case key == hashKey:
			return testbed.Command("HSET", key, "f", value)
		case ttl == 0:
			return testbed.Command("SET", key, value)
		}
		return testbed.Command("SET", key, value, "EX", strconv.Itoa(int(ttl.Seconds())))
	},
	found: regexp.MustCompile(`^(?:\*0|(?:\*1\r\n)?(?:\$-1|\$\d+\r\n(.+)))\r\n$`),
}

var memcachedDialect = &dialect{
	protocol: protocol.Memcached,
	newCodec: func() protocol.Codec { return memcache.NewCodec(limits) },
	wipe:     "flush_all\r\n",
	wiped:    "OK\r\n",
	reads:    func(key string) []string { return []string{"get " + key + "\r\n", "gets " + key + "\r\n"} },
	deletes:  func(key string) []string { return []string{"delete " + key + "\r\n", "touch " + key + " -1\r\n"} },
	write: func(key, value string, ttl time.Duration) string {
		return fmt.Sprintf("set %s 7 %d %d\r\n%s\r\n", key, int(ttl.Seconds()), len(value), value)
	},
	found: regexp.MustCompile(`^(?:VALUE \w+ 7 \d+(?: \d+)?\r\n(.+)\r\n)?END\r\n$`),
}

// value is empty for a miss. A reply of the wrong form counts as its own value,
// which nobody wrote.
func (d *dialect) value(reply []byte) string {
	if match := d.found.FindSubmatch(reply); match != nil {
		return string(match[1])
	}
	return fmt.Sprintf("%q", reply)
}
