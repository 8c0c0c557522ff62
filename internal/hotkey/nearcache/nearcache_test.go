package nearcache

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// modelLoop is an event loop with one connection to a server that holds one
// number. The test decides when each request runs and when its reply arrives,
// which no real server would let it do.
type modelLoop struct {
	stage.Env
	modelServer
	feature stage.Feature
	stage   stage.Stage
	table   *routing.Pool
}

type modelServer struct {
	value    *int
	requests []func()
	replies  []func()
}

func (l *modelLoop) Now() time.Duration                        { return time.Second }
func (l *modelLoop) Derive(_ *stage.Op, wire []byte) *stage.Op { return &stage.Op{Wire: wire} }

// AfterOlderPlans waits for the requests made so far.
func (l *modelLoop) AfterOlderPlans(task func()) {
	l.Send(stage.Client{}, nil, 0, func(stage.Result) { task() })
}

func (s *modelServer) Send(_ stage.Client, wire []byte, _ protocol.Shape, done stage.Done) {
	s.requests = append(s.requests, func() {
		reply := fmt.Sprint(*s.value)
		if string(wire) == "incr" {
			*s.value++
			reply = fmt.Sprint(*s.value)
		} else if strings.Contains(string(wire), "PTTL") {
			reply = ":-1\r\n"
		}
		s.replies = append(s.replies, func() { done(stage.Result{Reply: []byte(reply)}) })
	})
}

func (s *modelServer) Handle(op *stage.Op, done stage.Done) { s.Send(op.Client, op.Wire, 0, done) }

func (l *modelLoop) do(command *protocol.Command, done func(value int)) {
	key := []byte("k")
	var handler stage.Handler = &l.modelServer
	if l.stage != nil && l.stage.Screen(&stage.Access{Command: command, Key: key}) == stage.Claim {
		handler = l.stage
	}
	op := &stage.Op{Route: stage.Route{Pool: l.table}, Command: command, Keys: [][]byte{key}, Wire: []byte(command.Name)}
	handler.Handle(op, func(result stage.Result) {
		value := -1
		_, _ = fmt.Sscan(string(result.Reply), &value)
		done(value)
	})
}

func runFirst(queue *[]func()) {
	if len(*queue) > 0 {
		first := (*queue)[0]
		*queue = (*queue)[1:]
		first()
	}
}

func modelView(t *testing.T, setting string, hot ...plan.HotKey) *plan.View {
	table, err := routing.Parse([]byte("pools: {main: {protocol: redis, servers: [{address: '127.0.0.1:1'}], " + setting + "}}"))
	if err != nil {
		t.Fatal(err)
	}
	return &plan.View{Plan: &plan.Plan{HotKeys: hot}, Table: table}
}

func TestNoReadIsOlderThanAnAcknowledgedWrite(t *testing.T) {
	get := &protocol.Command{Name: "get", Traits: protocol.Repeatable}
	incr := &protocol.Command{Name: "incr", Traits: protocol.Write}
	k := plan.HotKey{Pool: "main", Key: []byte("k")}
	hot := modelView(t, "near_cache: {ttl: 1h}", k)
	views := []*plan.View{
		hot, hot, hot, hot, hot, hot,
		{Table: hot.Table, Plan: &plan.Plan{}},
		{Table: hot.Table, Plan: &plan.Plan{HotKeys: []plan.HotKey{{Pool: "main", Key: k.Key, WriteHot: true}}}},
		modelView(t, "", k),
	}
	answeredAtOnce := 0
	for seed := range uint64(50) {
		random, shared := rand.New(rand.NewPCG(seed, 0)), NewShared()
		var value, acknowledged, unanswered int
		loops := []*modelLoop{{feature: shared.Feature()}, {feature: shared.Feature()}}
		apply := func(l *modelLoop) {
			view := views[random.IntN(len(views))]
			l.value, l.table = &value, view.Table.Pools[0]
			l.stage = l.feature.Bind(l, view, l.table, &l.modelServer)
		}
		apply(loops[0])
		apply(loops[1])
		l := loops[0]
		for step := range 4000 {
			if random.IntN(8) == 0 { // a loop may stall for many steps
				l = loops[random.IntN(len(loops))]
			}
			switch choice := random.IntN(60); {
			case choice < 1:
				apply(l)
			case choice < 3:
				l.do(incr, func(written int) { acknowledged = max(acknowledged, written) })
			case choice < 16:
				floor, before := acknowledged, unanswered
				unanswered++
				l.do(get, func(read int) {
					unanswered--
					if read < floor {
						t.Fatalf("seed %d, step %d: read %d after %d was acknowledged", seed, step, read, floor)
					}
				})
				answeredAtOnce += before + 1 - unanswered
			case choice < 38:
				runFirst(&l.requests)
			default:
				runFirst(&l.replies)
			}
		}
		for _, l := range loops {
			for len(l.requests)+len(l.replies) > 0 {
				runFirst(&l.requests)
				runFirst(&l.replies)
			}
			l.feature.Bind(l, views[len(views)-1], l.table, nil)
		}
		if unanswered != 0 || len(shared.keys) != 0 {
			t.Fatalf("seed %d left %d reads unanswered and %d keys watched", seed, unanswered, len(shared.keys))
		}
	}
	if answeredAtOnce < 1000 {
		t.Errorf("only %d reads were hits", answeredAtOnce)
	}
}
