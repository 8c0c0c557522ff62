package proxy

import (
	"net"
	"runtime"
	"slices"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/test/testbed"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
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

// dialWorker runs a proxy of one worker, and connects to its pool "main".
func dialWorker(t *testing.T, table string, users []config.User, features ...stage.Feature) (*testbed.RedisConn, *worker) {
	t.Helper()
	view, err := plan.Compile(&plan.Plan{Routing: plan.Document{Revision: 1, Text: table}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	options := Options{Threads: 1, Log: zap.NewNop(), Features: func() []stage.Feature { return features }}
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
	p.Serve(socket, config.Listener{Protocol: protocol.Redis, Pool: "main", Users: users})
	return testbed.DialRedis(t, addr), p.workers[0]
}

func TestAFeatureOnOnePoolCostsTheOthersNothing(t *testing.T) {
	server := testbed.Redis(t).Addr
	table := testbed.Routing(
		testbed.RedisPool("main", server).With(`prefixes: {"s:": staged, "m:": mirrored}`),
		testbed.RedisPool("staged", server),
		testbed.RedisPool("mirrored", server).With("mirror: {to: shadow}"),
		testbed.RedisPool("shadow", testbed.Redis(t).Addr),
	)
	feature := &recorder{}
	client, w := dialWorker(t, table, nil, feature)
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

func TestAGuessIsNotKeptWhileItsRefusalIsDelayed(t *testing.T) {
	t.Setenv("PASSWORD", "right")
	password, err := credentials.Secret{PasswordEnv: "PASSWORD"}.Open(nil)
	if err != nil {
		t.Fatal(err)
	}
	table := testbed.Routing(testbed.RedisPool("main", testbed.Redis(t).Addr))
	heap := func() int {
		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		return int(memory.HeapAlloc)
	}
	const size = 8 << 20
	for _, words := range [][]string{{"AUTH"}, {"HELLO", "3", "AUTH", "default"}} {
		client, w := dialWorker(t, table, []config.User{{Name: "default", Password: password}})
		client.Want("OK", "AUTH", "right")
		guess := []byte(testbed.Command(append(words, strings.Repeat("x", size))...))
		w.loop.Call(func() {
			for s := range w.sessions {
				before := heap()
				for i := 0; i < 20 && s.state == reading; i++ { // the first few are refused at once
					s.Receive(guess)
				}
				if kept := heap() - before; !s.state.inCommand() || kept > size/2 {
					t.Errorf("%s: %d bytes kept, in state %d", words[0], kept, s.state)
				}
			}
		})
	}
}
