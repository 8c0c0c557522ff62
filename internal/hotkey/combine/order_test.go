package combine

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A model is a Redis that has one key, and may be out of memory.
type model struct {
	value string // empty if it is absent
	full  bool
}

func (m *model) run(words ...string) string {
	switch words[0] {
	case "GET":
		if m.value == "" {
			return "$-1\r\n"
		}
		return string(resp.AppendBulk(nil, m.value))
	case "DEL":
		defer func() { m.value = "" }()
		return fmt.Sprintf(":%d\r\n", min(len(m.value), 1))
	}
	if m.full {
		return "-OOM\r\n"
	}
	if words[0] == "SET" {
		m.value = words[2]
		return "+OK\r\n"
	}
	old, _ := strconv.ParseInt(m.value, 10, 64)
	delta, _ := strconv.ParseInt(words[2], 10, 64)
	if delta > 0 && old > math.MaxInt64-delta {
		return "-ERR overflow\r\n"
	}
	m.value = strconv.FormatInt(old+delta, 10)
	return ":" + m.value + "\r\n"
}

// A scene is a few connections' pipelines, and a server that runs what it is sent in order.
type scene struct {
	stage.Env
	server model
	sent   []func()
	asks   [][]*ask // by connection
}

type ask struct {
	scene *scene
	words []string
	reply string
}

func (*scene) Server(*routing.Pool, int) stage.Server { return steadyServer{} }

type steadyServer struct{ stage.Server }

func (steadyServer) Connection() uint64 { return 0 }

func (a *ask) Answer(result stage.Result) { a.reply += string(result.Reply) }
func (a *ask) Release(wire []byte)        { a.SendShared(wire, nil, 0, &stage.SharedCall{Done: a.Answer}) }

func (a *ask) SendShared(wire, _ []byte, _ protocol.Shape, shared *stage.SharedCall) {
	var words []string
	for _, word := range resp.Value(wire).Words() {
		words = append(words, string(word))
	}
	a.scene.sent = append(a.scene.sent, func() {
		reply := a.scene.server.run(words...)
		shared.Done(stage.Result{Reply: []byte(reply), Failed: reply[0] == '-'})
	})
}

// explains searches for an order in which a plain server gives those replies and ends with that value.
func (s *scene) explains(m model, asks [][]*ask) bool {
	over := true
	for i, own := range asks {
		if len(own) == 0 {
			continue
		}
		over = false
		next := m
		asks[i] = own[1:]
		found := next.run(own[0].words...) == own[0].reply && s.explains(next, asks)
		if asks[i] = own; found {
			return true
		}
	}
	return over && m == s.server
}

// play offers the requests in a random order, between random steps of the loop and the server.
func (s *scene) play(c *combiner, random *rand.Rand) {
	codec := resp.NewCodec(protocol.Limits{MaxValueSize: 100, MaxRequestSize: 100, MaxArguments: 10})
	orders, next, left := make([]sequencer, len(s.asks)), make([]int, len(s.asks)), 0
	for _, own := range s.asks {
		left += len(own)
	}
	for left > 0 || len(c.open) > 0 || len(s.sent) > 0 {
		switch dice, who := random.IntN(12), random.IntN(len(s.asks)); {
		case dice == 0 && len(c.open) > 0:
			c.loop.Cancel(&c.open[0].timer)
			c.open[0].send()
		case dice == 1 && len(s.sent) > 0:
			step := s.sent[0]
			s.sent = s.sent[1:]
			step()
		case next[who] < len(s.asks[who]):
			var req protocol.Request
			a := s.asks[who][next[who]]
			codec.Parse(&protocol.ParseState{}, resp.AppendCommand(nil, a.words...), &req)
			switch {
			case c.Offer(&orders[who], &req, stage.Offer{}):
				c.Take(&req, a)
			case orders[who].SendEarlier(req.Keys):
				a.Release(req.Wire)
			default:
				continue
			}
			next[who]++
			left--
		}
	}
}

// newCombiner returns a maker of one loop's combiners, for which the key k is write-hot.
func newCombiner(t *testing.T, name protocol.Name) func(stage.Env) *combiner {
	text := fmt.Sprintf("pools: {main: {protocol: %s, servers: [{name: a, address: 'a:1'}]}}", name)
	view, err := plan.Compile(&plan.Plan{Routing: plan.Document{Revision: 1, Text: text}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	loop, err := netloop.New()
	if err != nil {
		t.Fatal(err)
	}
	f := New().(*feature)
	return func(env stage.Env) *combiner {
		c := f.Combiner(loop, env, view.Table.Pools[0]).(*combiner)
		c.state.keys, *c.limits[0] = map[string]*hotKey{"k": {name: []byte("k")}}, serverLimit{largest: 100, waiting: 1}
		return c
	}
}

func TestSomeOrderExplainsEveryReply(t *testing.T) {
	t.Parallel()
	combinerFor := newCombiner(t, protocol.Redis)
	for seed := range uint64(4000) {
		random := rand.New(rand.NewPCG(seed, 0))
		first := model{value: []string{"", "7", "9223372036854775804"}[random.IntN(3)], full: random.IntN(4) == 0}
		s := &scene{server: first, asks: make([][]*ask, 1+random.IntN(3))}
		repertoire := [][]string{{"GET", "SET", "DEL"}, {"GET", "INCRBY", "INCRBY"}, {"GET", "SET", "DEL", "INCRBY", "INCRBY"}}[random.IntN(3)]
		for i := range 10 {
			words := []string{repertoire[random.IntN(len(repertoire))], "k"}
			switch words[0] {
			case "SET":
				words = append(words, strconv.Itoa(100*(i+1)))
			case "INCRBY":
				words = append(words, []string{"1", "2", "2", "-1"}[random.IntN(4)])
			}
			who := random.IntN(len(s.asks))
			s.asks[who] = append(s.asks[who], &ask{scene: s, words: words})
		}
		if s.play(combinerFor(s), random); !s.explains(first, s.asks) {
			var told strings.Builder
			for who, own := range s.asks {
				for _, a := range own {
					fmt.Fprintf(&told, "\n%d: %v drew %q", who, a.words, a.reply)
				}
			}
			t.Fatalf("seed %d went from %+v to %+v:%s", seed, first, s.server, &told)
		}
	}
	if combined := combinerFor(nil).state.combined; combined < 4000 {
		t.Errorf("only %d requests were combined", combined)
	}
}
