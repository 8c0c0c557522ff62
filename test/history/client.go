package history

import (
	"errors"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A client is one connection's worth of a protocol. It shares no code with the
// proxy.
type client interface {
	// get returns a value for each key, empty for a miss.
	get(keys []string) ([]string, error)
	set(key, value string, ttl time.Duration) error
	remove(key string) error
	// expire removes a key by ending its TTL.
	expire(key string) error
	// life is how long the server keeps what is set with a TTL of whole seconds.
	life(ttl time.Duration) Life
}

func dial(t testing.TB, name protocol.Name, addr string) client {
	t.Helper()
	if name == protocol.Redis {
		return redisClient{testbed.DialRedis(t, addr)}
	}
	c := memcache.New(addr)
	c.Timeout = testbed.Patience
	t.Cleanup(func() { _ = c.Close() })
	return memcachedClient{c}
}

type redisClient struct{ conn *testbed.RedisConn }

func (c redisClient) do(args ...string) (testbed.Reply, error) {
	reply, err := c.conn.Try(args...)
	if err == nil && reply.IsError() {
		err = errors.New(reply.Text)
	}
	return reply, err
}

func (c redisClient) run(args ...string) error {
	_, err := c.do(args...)
	return err
}

func (c redisClient) get(keys []string) ([]string, error) {
	if len(keys) == 1 {
		reply, err := c.do("GET", keys[0])
		return []string{reply.Text}, err
	}
	reply, err := c.do(append([]string{"MGET"}, keys...)...)
	if err == nil && len(reply.Items) != len(keys) {
		err = fmt.Errorf("MGET of %d keys gave %v", len(keys), reply)
	}
	var values []string
	for _, item := range reply.Items {
		values = append(values, item.Text)
	}
	return values, err
}

func (c redisClient) set(key, value string, ttl time.Duration) error {
	if ttl == 0 {
		return c.run("SET", key, value)
	}
	return c.run("SET", key, value, "PX", strconv.FormatInt(ttl.Milliseconds(), 10))
}

func (c redisClient) remove(key string) error { return c.run("DEL", key) }
func (c redisClient) expire(key string) error { return c.run("EXPIRE", key, "0") }

// Redis expires by the wall clock, which may drift from the history's.
func (redisClient) life(ttl time.Duration) Life {
	return Life{ttl - 50*time.Millisecond, ttl + 50*time.Millisecond}
}

type memcachedClient struct{ *memcache.Client }

func (c memcachedClient) get(keys []string) ([]string, error) {
	items, err := c.GetMulti(keys)
	values := make([]string, len(keys))
	for i, key := range keys {
		if item := items[key]; item != nil {
			values[i] = string(item.Value)
		}
	}
	return values, err
}

func (c memcachedClient) set(key, value string, ttl time.Duration) error {
	return c.Set(&memcache.Item{Key: key, Value: []byte(value), Expiration: int32(ttl / time.Second)})
}

func (c memcachedClient) remove(key string) error { return ignoreMiss(c.Delete(key)) }
func (c memcachedClient) expire(key string) error { return ignoreMiss(c.Touch(key, -1)) }

// memcached's clock counts whole seconds, and is set by a timer that drifts, so
// that it sometimes skips one.
func (memcachedClient) life(ttl time.Duration) Life {
	return Life{ttl - 2*time.Second, ttl + time.Second}
}

func ignoreMiss(err error) error {
	if errors.Is(err, memcache.ErrCacheMiss) {
		return nil
	}
	return err
}
