package store

import (
	"fmt"
	"time"
)

var (
	redisTouched     = oneOf(map[string]Outcome{":1\r\n": Stored, ":0\r\n": Absent})
	memcachedTouched = oneOf(map[string]Outcome{"TOUCHED\r\n": Stored, "NOT_FOUND\r\n": Absent})
)

func (redis) Add(key, value []byte, ttl time.Duration) Request {
	return redisCommand(redisAdded, []byte("SET"), key, value, []byte("NX"), []byte("PX"), decimal(ttl.Milliseconds()))
}

func (redis) Touch(key []byte, ttl time.Duration) Request {
	return redisCommand(redisTouched, []byte("PEXPIRE"), key, decimal(ttl.Milliseconds()))
}

func (memcached) Add(key, value []byte, ttl time.Duration) Request {
	return add(key, Item{Value: value, TTL: ttl})
}

func (memcached) Touch(key []byte, ttl time.Duration) Request {
	return Request{Wire: fmt.Appendf(nil, "touch %s %d\r\n", key, exptime(ttl)), decode: memcachedTouched}
}
