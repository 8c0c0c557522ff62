package stamp

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const callTimeout = time.Second

// Links keeps one connection to each server while it is in use.
type Links struct {
	// Scope is from pool.NewScope.
	Scope context.Context
	// Topology says where Cluster and Sentinel pools are now.
	Topology func() routing.Topology

	client pool.Client
}

// To returns the servers of some tables, any of which may be nil. The first to
// list a location says how to log in there. A Cluster counts as one server.
func (l *Links) To(tables ...*routing.Table) Servers {
	servers := Servers{}
	for _, table := range tables {
		for _, place := range table.DeclaredPlaces() {
			if at := place.Location(); servers[at] == nil {
				servers[at] = server{l, place, store.For(place.Pool.Protocol)}
			}
		}
	}
	return servers
}

// A server is a place, wherever its Cluster or its sentinels have it at the moment.
type server struct {
	links   *Links
	place   routing.Place
	dialect store.Dialect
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
func (s server) do(key string, request store.Request) (reply store.Reply, err error) {
	ctx, cancel := context.WithTimeout(s.links.Scope, callTimeout)
	defer cancel()
	err = s.links.client.UseWithRetry(ctx, s.targetOf(key), func(conn *pool.Conn) (err error) {
		if reply, err = request.Do(ctx, conn); reply.Outcome == store.Refused {
			err = errors.New(strings.TrimPrefix(string(reply.Value), "-"))
		}
		return err
	})
	if err != nil {
		return store.Reply{}, err
	}
	return reply, nil
}

func (s server) Get(key string) (Item, error) {
	reply, err := s.do(key, s.dialect.Get([]byte(key)))
	return Item{reply.Value, uint64(reply.Token)}, err
}

func (s server) Swap(key string, old Item, value []byte, ttl time.Duration) (bool, error) {
	was := store.Item{Value: old.Value, Token: store.Token(old.CAS)}
	reply, err := s.do(key, s.dialect.PutIf([]byte(key), was, value, cmp.Or(ttl, store.Forever)))
	return reply.Outcome == store.Stored, err
}

func (s server) Delete(key string) error {
	_, err := s.do(key, s.dialect.Delete([]byte(key)))
	return err
}
