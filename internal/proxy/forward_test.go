package proxy

import (
	"net"
	"slices"
	"testing"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// recorder is a feature of the pool "staged", which notes the keys that it is asked about.
type recorder struct {
	stage.Handler
	screened []string
}

func (r *recorder) Bind(_ stage.Env, _ *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	if pool.Name != "staged" {
		return nil
	}
	r.Handler = next
	return r
}

func (r *recorder) Screen(access *stage.Access) stage.Verdict {
	r.screened = append(r.screened, string(access.Key))
	return stage.Claim
}

func (*recorder) Report(*stats.Sheet) {}

func TestAFeatureOnOnePoolCostsTheOthersNothing(t *testing.T) {
	server := testbed.Redis(t).Addr
	view, err := plan.Compile(&plan.Plan{Routing: plan.Document{Revision: 1, Text: testbed.Routing(
		testbed.RedisPool("main", server).With(`prefixes: {"s:": staged, "m:": mirrored}`),
		testbed.RedisPool("staged", server),
		testbed.RedisPool("mirrored", server).With("mirror: {to: shadow}"),
		testbed.RedisPool("shadow", testbed.Redis(t).Addr),
	)}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	feature := &recorder{}
	options := Options{Threads: 1, Log: zap.NewNop(), Features: func() []stage.Feature { return []stage.Feature{feature} }}
	if _, err := yamlfile.Decode([]byte("{}"), &options.Limits); err != nil {
		t.Fatal(err)
	}
	p, err := New(options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = p.Shutdown(t.Context()) })
	<-p.Apply(view)
	addr := testbed.UnixAddr(t)
	socket, err := net.Listen(routing.SplitAddress(addr))
	if err != nil {
		t.Fatal(err)
	}
	p.Serve(socket, config.Listener{Protocol: protocol.Redis, Pool: "main"})
	client, w := testbed.DialRedis(t, addr), p.workers[0]
	client.Want("PONG", "PING")

	for _, c := range []struct {
		request  []string
		screened []string
		mirrored uint64
		lookups  int // one for each key
	}{
		{[]string{"GET", "a"}, nil, 0, 1},
		{[]string{"MSET", "a", "1", "b", "2"}, nil, 0, 2},
		{[]string{"EVAL", "return 1", "1", "a"}, nil, 0, 1},
		{[]string{"GET", "s:a"}, []string{"s:a"}, 0, 1},
		{[]string{"SET", "m:a", "1"}, nil, 1, 1},
		{[]string{"DEL", "a", "s:a", "m:a"}, []string{"s:a"}, 1, 3},
	} {
		w.loop.Call(func() {
			counters := w.routes.byName["mirrored"].stats
			feature.screened, counters.mirrored, w.routes.lookups, w.access.Key = nil, 0, 0, nil
			for s := range w.sessions {
				s.Receive([]byte(testbed.Command(c.request...)))
			}
			if !slices.Equal(feature.screened, c.screened) || (w.access.Key != nil) != (c.screened != nil) ||
				counters.mirrored != c.mirrored || w.routes.lookups != c.lookups {
				t.Errorf("%q: screened %q, mirrored %d, %d lookups", c.request, feature.screened, counters.mirrored, w.routes.lookups)
			}
		})
		client.Reply()
	}
}
