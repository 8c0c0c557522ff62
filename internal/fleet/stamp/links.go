package stamp

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const callTimeout = time.Second

// Links keeps one connection to each server while it is in use.
type Links struct {
	// Topology says where Cluster and Sentinel pools are now.
	Topology func() routing.Topology

	client pool.Client
}

// To returns the servers of some tables, any of which may be nil. The first to
// list a location says how to log in there. A Cluster counts as one server.
func (l *Links) To(tables ...*routing.Table) Servers {
	servers := Servers{}
	for _, table := range tables {
		for _, place := range table.Places() {
			if at := place.Location(); servers[at] == nil {
				servers[at] = l.store(place)
			}
		}
	}
	return servers
}

func (l *Links) store(place routing.Place) Store {
	s := server{l, place}
	if place.Pool.Protocol == protocol.Redis {
		return redisStore{s}
	}
	return memcachedStore{s}
}

// A server is a place, wherever its Cluster or its sentinels have it at the moment.
type server struct {
	links *Links
	place routing.Place
}

func (s server) targetOf(key string) pool.Target {
	at := s.place
	if at.Pool.Managed() {
		if at.Pool = at.Pool.Resolve(s.links.Topology()); at.Pool.IsCluster() {
			at.Server = at.Pool.Place([]byte(key))
		}
	}
	target := pool.TargetAt(at)
	target.Pool, target.Server = "", "" // so that pools share the connection
	return target
}

// do sends a request about a key. All of a Store's calls are safe to repeat.
func (s server) do(key string, request pool.Request, read func(reply []byte) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	return s.links.client.UseWithRetry(ctx, s.targetOf(key), func(conn *pool.Conn) error {
		replies, err := conn.Do(ctx, request)
		if err != nil {
			return err
		}
		return read(replies[0])
	})
}

type redisStore struct{ server }

// swapScript deletes first, since Redis lets a script that has begun to write go
// on when memory is full.
const swapScript = `if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], unpack(ARGV, 2))
return 1`

func (r redisStore) command(key string, words ...string) (value resp.Value, err error) {
	err = r.do(key, pool.Command(words...), func(reply []byte) error {
		value = reply
		return value.Err()
	})
	if err != nil {
		return nil, err
	}
	return value, nil
}

func (r redisStore) Get(key string) (Item, error) {
	value, err := r.command(key, "GET", key)
	return Item{Value: value.Bytes()}, err
}

func (r redisStore) Swap(key string, old Item, value []byte, ttl time.Duration) (bool, error) {
	words := []string{"EVAL", swapScript, "1", key, string(old.Value), string(value)}
	if ttl > 0 {
		words = append(words, "PX", fmt.Sprint(ttl.Milliseconds()))
	}
	swapped, err := r.command(key, words...)
	return swapped.Int() == 1, err
}

func (r redisStore) Delete(key string) error {
	_, err := r.command(key, "DEL", key)
	return err
}

// memcachedStore uses no meta command, which a server may lack.
type memcachedStore struct{ server }

func (m memcachedStore) command(key string, request pool.Request) (text string, err error) {
	err = m.do(key, request, func(reply []byte) error {
		if text = string(reply); strings.HasPrefix(text, "SERVER_ERROR") || strings.HasPrefix(text, "CLIENT_ERROR") {
			return errors.New(strings.TrimSpace(text))
		}
		return nil
	})
	return text, err
}

func (m memcachedStore) Get(key string) (item Item, err error) {
	reply, err := m.command(key, pool.Request{Wire: fmt.Appendf(nil, "gets %s\r\n", key), Shape: protocol.NamedItems, Keys: [][]byte{[]byte(key)}})
	if line, rest, _ := strings.Cut(reply, "\r\n"); err == nil && rest != "" {
		item.Value = []byte(strings.TrimSuffix(rest, "\r\nEND\r\n"))
		if words := strings.Fields(line); len(words) == 5 { // VALUE key flags bytes token
			item.CAS, err = strconv.ParseUint(words[4], 10, 64)
		}
	}
	return item, err
}

func (m memcachedStore) Swap(key string, old Item, value []byte, ttl time.Duration) (bool, error) {
	verb, token := "add", ""
	if old.Value != nil {
		verb, token = "cas", fmt.Sprint(" ", old.CAS)
	}
	reply, err := m.command(key, pool.Request{Wire: fmt.Appendf(nil, "%s %s 0 %d %d%s\r\n%s\r\n", verb, key, ttl/time.Second, len(value), token, value)})
	return reply == "STORED\r\n", err
}

func (m memcachedStore) Delete(key string) error {
	_, err := m.command(key, pool.Request{Wire: fmt.Appendf(nil, "delete %s\r\n", key)})
	return err
}
