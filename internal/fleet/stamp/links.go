package stamp

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/gomodule/redigo/redis"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	callTimeout = time.Second
	// maxIdle outlasts the pause between a Keeper's visits.
	maxIdle = 8 * time.Second
)

// Links keeps one connection to each server while it is in use.
type Links struct {
	// Topology says where Cluster and Sentinel pools are now.
	Topology func() routing.Topology

	mu   sync.Mutex
	open map[pool.Target]*link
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
	if !place.Pool.Managed() {
		target := pool.TargetOf(place.Pool, place.Server)
		return site{l, func(string) pool.Target { return target }}
	}
	return site{l, func(key string) pool.Target {
		now := place.Pool.Resolve(l.Topology())
		if now.IsCluster() {
			return pool.TargetOf(now, now.Place([]byte(key)))
		}
		return pool.TargetOf(now, place.Server)
	}}
}

// A site is a Store at the server that holds a key.
type site struct {
	links    *Links
	targetOf func(key string) pool.Target
}

func (s site) Get(key string) (item Item, err error) {
	err = s.links.use(s.targetOf(key), func(c Store) error {
		item, err = c.Get(key)
		return err
	})
	return item, err
}

func (s site) Swap(key string, old Item, value []byte, ttl time.Duration) (swapped bool, err error) {
	err = s.links.use(s.targetOf(key), func(c Store) error {
		swapped, err = c.Swap(key, old, value, ttl)
		return err
	})
	return swapped, err
}

func (s site) Delete(key string) error {
	return s.links.use(s.targetOf(key), func(c Store) error { return c.Delete(key) })
}

type link struct {
	conn   net.Conn
	client Store
	idle   *time.Timer
}

// use lends work a connection. All of a Store's calls are safe to repeat, so one
// that finds an old connection closed takes a new one.
func (l *Links) use(target pool.Target, work func(Store) error) error {
	deadline := time.Now().Add(callTimeout)
	target.Pool, target.Server = "", ""
	for {
		link := l.take(target)
		reused := link != nil
		if !reused {
			var err error
			if link, err = dial(target, deadline); err != nil {
				return err
			}
		}
		err := errors.Join(link.conn.SetDeadline(deadline), work(link.client))
		if err == nil {
			l.keep(target, link)
			return nil
		}
		if _ = link.conn.Close(); !reused || !time.Now().Before(deadline) {
			return err
		}
	}
}

func (l *Links) take(target pool.Target) *link {
	l.mu.Lock()
	defer l.mu.Unlock()
	link := l.open[target]
	if delete(l.open, target); link == nil || !link.idle.Stop() {
		return nil
	}
	return link
}

func (l *Links) keep(target pool.Target, kept *link) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open[target] != nil {
		_ = kept.conn.Close()
		return
	}
	if l.open == nil {
		l.open = map[pool.Target]*link{}
	}
	l.open[target] = kept
	kept.idle = time.AfterFunc(maxIdle, func() {
		_ = kept.conn.Close()
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.open[target] == kept {
			delete(l.open, target)
		}
	})
}

func dial(target pool.Target, deadline time.Time) (*link, error) {
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	conn, err := pool.Connect(ctx, target)
	if err != nil {
		return nil, err
	}
	if target.Protocol == protocol.Redis {
		return &link{conn: conn, client: redisStore{redis.NewConn(conn, callTimeout, callTimeout)}}, nil
	}
	client := memcache.NewFromSelector(onlyServer{conn.RemoteAddr()})
	client.Timeout = callTimeout
	client.DialContext = func(context.Context, string, string) (net.Conn, error) { return conn, nil }
	return &link{conn: conn, client: memcachedStore{client}}, nil
}

type redisStore struct{ redis.Conn }

// swapScript deletes first, since Redis lets a script that has begun to write go
// on when memory is full.
const swapScript = `if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], unpack(ARGV, 2))
return 1`

func (r redisStore) Get(key string) (Item, error) {
	value, err := redis.Bytes(r.Do("GET", key))
	if errors.Is(err, redis.ErrNil) {
		err = nil
	}
	return Item{Value: value}, err
}

func (r redisStore) Swap(key string, old Item, value []byte, ttl time.Duration) (bool, error) {
	args := redis.Args{swapScript, 1, key, old.Value, value}
	if ttl > 0 {
		args = args.Add("PX", ttl.Milliseconds())
	}
	return redis.Bool(r.Do("EVAL", args...))
}

func (r redisStore) Delete(key string) error {
	_, err := r.Do("DEL", key)
	return err
}

type memcachedStore struct{ client *memcache.Client }

func (m memcachedStore) Get(key string) (Item, error) {
	item, err := m.client.Get(key)
	if err != nil {
		return Item{}, unless(err, memcache.ErrCacheMiss)
	}
	return Item{item.Value, item.CasID}, nil
}

func (m memcachedStore) Swap(key string, old Item, value []byte, ttl time.Duration) (bool, error) {
	store := m.client.CompareAndSwap
	if old.Value == nil {
		store = m.client.Add
	}
	err := store(&memcache.Item{Key: key, Value: value, CasID: old.CAS, Expiration: int32(ttl.Seconds())})
	return err == nil, unless(err, memcache.ErrNotStored, memcache.ErrCASConflict, memcache.ErrCacheMiss)
}

func (m memcachedStore) Delete(key string) error {
	return unless(m.client.Delete(key), memcache.ErrCacheMiss)
}

func unless(err error, expected ...error) error {
	for _, outcome := range expected {
		if errors.Is(err, outcome) {
			return nil
		}
	}
	return err
}

type onlyServer struct{ net.Addr }

func (s onlyServer) PickServer(string) (net.Addr, error)   { return s.Addr, nil }
func (s onlyServer) Each(visit func(net.Addr) error) error { return visit(s.Addr) }
