// Package routingprefix takes mcrouter's routing prefixes off keys, so that
// /region/cluster/name and name are one key, which the servers know as name.
package routingprefix

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// Feature must have the first stage that a request meets, so that no other sees a prefix.
func Feature() feature.Feature {
	return feature.Feature{NewAgent: func(feature.Host) feature.Agent {
		return feature.Agent{Stages: func() []stage.Feature { return []stage.Feature{loop{}} }}
	}}
}

type loop struct{}

// Bind implements stage.Feature.
func (loop) Bind(env stage.Env, _ *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	if len(pool.RoutingPrefixes) == 0 {
		return nil
	}
	return &stripper{env: env, pool: pool, next: next, dialect: store.For(pool.Protocol)}
}

// Report implements stage.Feature.
func (loop) Report(*stats.Sheet) {}

type stripper struct {
	env     stage.Env
	pool    *routing.Pool
	next    stage.Handler
	dialect store.Dialect
	access  stage.Access
}

// Screen implements stage.Stage. A request waits for whatever would hold the bare key.
func (s *stripper) Screen(access *stage.Access) stage.Verdict {
	prefix, name := placement.CutRoutingPrefix(access.Key)
	if prefix == nil {
		return stage.Pass
	} else if s.objection(access.Home, prefix, name) != "" {
		return stage.Claim
	}
	s.access = *access
	s.access.Key, s.access.Owner = name, s.pool.Place(name)
	return max(stage.Claim, s.env.Screen(&s.access))
}

func (s *stripper) objection(home *routing.Pool, prefix, name []byte) string {
	second, _ := placement.CutRoutingPrefix(name)
	switch {
	case !s.pool.RoutingPrefixes[string(prefix)]:
		return "the key's routing prefix is not among the pool's routing_prefixes"
	case len(name) == 0, second != nil, bytes.ContainsAny(name, " \r\n\x00"), protocol.IsReserved(name), protocol.IsVersioned(name):
		return "what follows the routing prefix cannot be used as a key"
	case home.Route(name) != s.pool:
		return "the key belongs to another pool without its routing prefix"
	}
	return ""
}

// Handle implements stage.Handler. A memcached op has one key, which it may repeat.
func (s *stripper) Handle(op *stage.Op, done stage.Done) {
	prefix, name := placement.CutRoutingPrefix(op.Keys[0])
	if prefix == nil {
		s.next.Handle(op, done)
		return
	}
	if why := s.objection(op.Home, prefix, name); why != "" {
		done(stage.Result{Reply: s.dialect.AppendError(nil, protocol.ServerError, why), Failed: true})
		return
	}
	bare, restore := s.dialect.Divert(s.env, op, func([]byte) []byte { return name }, 0)
	bare.Owner = s.pool.Place(name)
	restored := func(result stage.Result) { done(restore(result)) }
	if namespace, _ := s.pool.Namespaces.Of(name); namespace == nil { // or it is sampled once it has its version
		restored = s.env.Sample(bare, name, restored)
	}
	s.next.Handle(bare, restored)
}
