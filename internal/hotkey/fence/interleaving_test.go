package fence

import (
	"bytes"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// These tests run the stage itself, one proxy for each client, against a model of one
// Redis and one row. They try every order in which the proxies' requests can arrive.

// A world is one run.
type world struct {
	flaw    func(*ledger) // applied to every ledger that is stored
	noSwap  bool          // records are overwritten, whatever they hold
	key     string        // the cached value, if any
	record  []byte
	row     int // its version
	settled int // the newest version whose write was acknowledged
	proxies []*model
}

// A model is a proxy with one client. It is its own Env, Server and next stage.
type model struct {
	stage.Env
	*world
	stage     stage.Handler
	forgetful *feature // if set, it is made to forget its clients before each request
	next      func()   // its one step to come
	history   string   // all that it has heard, which decides its state
	lastHeard int      // where the last reply starts in that
	polled    []byte   // the record when it last paused
}

type modelServer struct {
	stage.Server
	*model
}

var (
	modelView  = viewOf(`pools: {main: {protocol: redis, stampede: {fence: 2s}, servers: [{name: a, address: "a:1"}]}}`)
	modelCodec = resp.NewCodec(protocol.Limits{MaxValueSize: 1 << 10, MaxRequestSize: 1 << 12, MaxArguments: 16})
)

func viewOf(document string) *plan.View {
	table, err := routing.Parse([]byte(document))
	if err != nil {
		panic(err)
	}
	return &plan.View{Plan: &plan.Plan{}, Table: table}
}

func (m *model) Now() time.Duration                     { return 0 }
func (m *model) Server(*routing.Pool, int) stage.Server { return modelServer{model: m} }

// After waits until the record has changed, since a look before that shows nothing new.
func (m *model) After(_ time.Duration, task func()) { m.next, m.polled = task, m.record }

func (m *model) Derive(_ *stage.Op, wire []byte) *stage.Op {
	var req protocol.Request
	modelCodec.Parse(new(protocol.ParseState), wire, &req)
	own, pool := req.Clone(), modelView.Table.Pools[0]
	return &stage.Op{Route: stage.Route{Home: pool, Pool: pool}, Command: own.Command, Args: own.Args, Keys: own.Keys, Wire: wire}
}

func (m *model) Handle(op *stage.Op, done stage.Done) { m.send(op.Args, done) }

func (s modelServer) Send(_ stage.Client, wire []byte, _ protocol.Shape, done stage.Done) {
	switch words := resp.Value(bytes.Clone(wire)).Words(); {
	case bytes.Contains(words[1], []byte(":busy:")):
	case bytes.HasSuffix(words[1], []byte(":flushed")):
		done(stage.Result{Reply: []byte("$-1\r\n")})
	default:
		s.send(words, done)
	}
}

func (m *model) send(words [][]byte, done stage.Done) {
	m.next = func() {
		reply := m.serve(words)
		if reply == conflict { // it starts its edit again, as if it had not read the record
			m.history = m.history[:m.lastHeard]
		} else {
			m.history, m.lastHeard = m.history+reply, len(m.history)
		}
		done(stage.Result{Reply: []byte(reply)})
	}
}

const conflict = ":0\r\n"

func bulk(value string) string {
	if value == "" {
		return "$-1\r\n"
	}
	return string(resp.AppendBulk(nil, value))
}

func (w *world) serve(words [][]byte) string {
	switch name := string(words[0]); {
	case name == "GET" && protocol.IsReserved(words[1]):
		return bulk(string(w.record))
	case name == "GET":
		return bulk(w.key)
	case name == "EVAL" && (w.noSwap || bytes.Equal(words[4], w.record)):
		l, _ := decode(words[5])
		w.flaw(&l)
		w.record = l.encode()
		return ":1\r\n"
	case name == "EVAL":
		return conflict
	case name == "SET" && len(words) > 3 && w.key != "":
		return bulk("")
	case name == "SET":
		w.key = string(words[2])
		return "+OK\r\n"
	}
	w.key = ""
	return ":1\r\n"
}

func (m *model) do(command string, then func(reply string)) {
	if m.forgetful != nil {
		m.forgetful.loaders = loaders{}
	}
	op := m.Derive(nil, resp.AppendCommand(nil, strings.Fields(command)...))
	m.stage.Handle(op, func(result stage.Result) { then(string(result.Reply)) })
}

// A client is what one proxy is asked.
type client func(*model)

// loading reads the row after a miss, and stores it with the given options.
func loading(options string) client {
	return func(m *model) {
		m.do("GET k", func(reply string) {
			if reply != bulk("") {
				return
			}
			m.next = func() {
				m.history += fmt.Sprint(m.row)
				m.do(fmt.Sprint("SET k ", m.row, options), func(string) {})
			}
		})
	}
}

func looking(m *model) { m.do("GET k", func(string) {}) }

func writing(command string) client {
	return func(m *model) {
		m.next = func() {
			m.row++
			m.history += "committed"
			m.do(command, func(string) { m.settled = m.row })
		}
	}
}

// rewriting sets the new row and then deletes it, so its set closes a reader's load.
func rewriting(m *model) {
	m.next = func() {
		m.row++
		m.history += "committed"
		m.do("SET k 1", func(string) {
			m.do("DEL k", func(string) {
				m.settled = m.row
				looking(m)
			})
		})
	}
}

type scene struct {
	clients []client
	// atTheEnd is for a scene in which a stale value may be readable for a while.
	atTheEnd bool
	pooled   bool // each request comes on another connection
}

func pooled(s scene) scene {
	s.pooled = true
	return s
}

func (s scene) start(w world) *world {
	for i, c := range s.clients {
		m := &model{world: &w}
		loop := &feature{pools: map[string]*counters{}, clock: func() time.Time { return time.Unix(1e9, 0) }, ids: uint64(i) << 32, waiting: maxWaiting}
		m.stage = loop.Bind(m, modelView, modelView.Table.Pools[0], m)
		if s.pooled {
			m.forgetful = loop
		}
		w.proxies = append(w.proxies, m)
		c(m)
	}
	return &w
}

func (w *world) step(proxy int) {
	m := w.proxies[proxy]
	next := m.next
	m.next, m.polled = nil, nil
	next()
}

func (w *world) state() uint64 {
	state := append([]byte{byte(w.row), byte(w.settled)}, w.key+"|"+string(w.record)...)
	for _, m := range w.proxies {
		state = append(append(append(state, "|"...), m.history...), byte(len(m.polled)))
	}
	return xxhash.Sum64(state)
}

// explore returns the first order that shows a fault, and how many ended with the row cached.
func (s scene) explore(initial world) (fault string, states, cached int) {
	seen := map[uint64]bool{}
	var visit func(w *world, order []int)
	visit = func(w *world, order []int) {
		state := w.state()
		if seen[state] || fault != "" {
			return
		}
		seen[state] = true
		var ready []int
		for i, m := range w.proxies {
			if m.next != nil && (m.polled == nil || !bytes.Equal(m.polled, w.record)) {
				ready = append(ready, i)
			}
		}
		switch over := len(ready) == 0; {
		case w.key != "" && w.key < fmt.Sprint(w.settled) && (over || !s.atTheEnd):
			fault = fmt.Sprint("stale after ", order)
		case over && !w.noSwap && slices.ContainsFunc(w.proxies, func(m *model) bool { return m.next != nil }):
			fault = fmt.Sprint("stuck after ", order)
		case over && w.key != "":
			cached++
		}
		for n, i := range ready {
			if n > 0 { // the first branch has used w up
				w = s.start(initial)
				for _, earlier := range order {
					w.step(earlier)
				}
			}
			w.step(i)
			visit(w, append(slices.Clip(order), i))
		}
	}
	visit(s.start(initial), nil)
	return fault, len(seen), cached
}

var (
	deleting = writing("DEL k")
	setting  = writing("SET k 1")

	oneDelete    = scene{clients: []client{loading(""), deleting}}
	oneOverwrite = scene{clients: []client{loading(""), setting}}
	oneRewrite   = scene{clients: []client{loading(""), rewriting}}
	oneLooker    = scene{clients: []client{loading(""), looking, deleting}}

	everyScene = flag.Bool("every-scene", false, "also try every order of two loaders and a writer")
)

func TestNoOrderLeavesAStaleValue(t *testing.T) {
	scenes := map[string]scene{
		"a delete":                pooled(oneDelete),
		"an overwrite":            pooled(oneOverwrite),
		"an add and a delete":     {clients: []client{loading(" NX"), deleting}, pooled: true},
		"an add and a set":        {clients: []client{loading(" NX"), setting}, pooled: true},
		"a miss that never sets":  pooled(oneLooker),
		"a set, a delete, a miss": oneRewrite,
	}
	if *everyScene {
		scenes["two loaders"] = scene{clients: []client{loading(""), loading(""), deleting}, pooled: true}
		scenes["two loaders and a set"] = scene{clients: []client{loading(""), loading(""), setting}, pooled: true, atTheEnd: true}
		scenes["two known loaders and a set"] = scene{clients: []client{loading(""), loading(""), setting}, atTheEnd: true}
		scenes["two adds"] = scene{clients: []client{loading(" NX"), loading(" NX"), deleting}, pooled: true}
	}
	for name, s := range scenes {
		fault, states, cached := s.explore(world{flaw: func(*ledger) {}})
		if t.Logf("%s: %d states", name, states); fault != "" || cached == 0 {
			t.Errorf("%s: %s; %d orders cached the row", name, fault, cached)
		}
	}
}

func TestEachStepIsNeeded(t *testing.T) {
	for name, c := range map[string]struct {
		scene
		world
	}{
		"noting a miss":            {pooled(oneDelete), world{flaw: func(l *ledger) { l.loads, l.end = nil, 0 }}},
		"dooming open loads":       {pooled(oneLooker), world{flaw: func(l *ledger) { l.doomed = 0 }}},
		"knowing the connection":   {pooled(oneRewrite), world{flaw: func(*ledger) {}}},
		"waiting for passes":       {oneDelete, world{flaw: func(l *ledger) { l.passes = nil }}},
		"keeping the closed loads": {pooled(oneOverwrite), world{flaw: func(l *ledger) { l.end = map[bool]instant{true: l.end}[len(l.loads) > 0] }}},
		"compare-and-swap":         {pooled(oneLooker), world{flaw: func(*ledger) {}, noSwap: true}},
	} {
		if fault, _, _ := c.explore(c.world); !strings.HasPrefix(fault, "stale") {
			t.Errorf("no order fails without %s", name)
		} else {
			t.Logf("without %s: %s", name, fault)
		}
	}
}
