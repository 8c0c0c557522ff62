// Package movetest runs a mover against two real servers one step at a time, so
// that a test decides the order of the steps and which are never taken.
package movetest

import (
	"bytes"
	"io"
	"math"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// Rig has every key move from the server "old" to "new", but those that start
// with "stays".
type Rig struct {
	Path move.Path

	t     *testing.T
	mover move.Mover
	codec protocol.Codec
	conns [2]*testbed.Conn
}

// New returns a rig over two running servers.
func New(t *testing.T, mover move.Mover, name protocol.Name, from, to string) *Rig {
	table := &routing.Pool{Name: "main", Protocol: name, Servers: []routing.Server{{Name: "old", Address: from}, {Name: "new", Address: to}}}
	limits := protocol.Limits{MaxValueSize: math.MaxInt32, MaxRequestSize: math.MaxInt32, MaxArguments: math.MaxInt32}
	r := &Rig{
		Path: move.Path{From: routing.Place{Pool: table}, To: routing.Place{Pool: table, Server: 1}},
		t:    t, mover: mover, codec: resp.NewCodec(limits), conns: [2]*testbed.Conn{testbed.Dial(t, from), testbed.Dial(t, to)},
	}
	if name == protocol.Memcached {
		r.codec = memcache.NewCodec(limits)
	}
	return r
}

// A Request is a client's request on a proxy of its own.
type Request struct {
	stage.Env

	// Reply is empty until the client is answered, and starts with "failed: " if the
	// proxy gave up.
	Reply string

	rig   *Rig
	owner link
	stage stage.Stage
	steps []step
}

type step struct {
	server   int
	wire     []byte
	exchange protocol.Exchange
	done     stage.Done
}

// Start admits a request in a phase, and sends nothing yet.
func (r *Rig) Start(phase plan.Phase, wire string) *Request {
	q := &Request{rig: r}
	q.owner = link{request: q}
	if phase == plan.PhaseMoving || phase == plan.PhasePurging {
		q.owner.server = 1
	}
	q.stage = r.mover.Stage(q, phase, paths{q}, q.owner)
	q.Also(wire, &q.Reply)
	return q
}

// Also admits another client's request on the same proxy.
func (q *Request) Also(wire string, reply *string) {
	op := q.Derive(nil, []byte(wire))
	var handler stage.Handler = q.owner
	for _, key := range op.Keys {
		if q.stage != nil && q.stage.Screen(&stage.Access{Command: op.Command, Key: key}) == stage.Claim {
			handler = q.stage
		}
	}
	handler.Handle(op, func(result stage.Result) {
		if *reply = string(result.Reply); result.Err != nil {
			*reply = "failed: " + result.Err.Message
		}
	})
}

// Do runs a request to its end.
func (r *Rig) Do(phase plan.Phase, wire string) string { return r.Start(phase, wire).Finish() }

// Busy reports whether steps remain.
func (q *Request) Busy() bool { return len(q.steps) > 0 }

// Step takes that many steps.
func (q *Request) Step(count int) *Request {
	for range count {
		s := q.pop()
		s.done(q.rig.exchange(&s))
	}
	return q
}

// TimeOut fails the next step, and returns a function that has it land after all.
func (q *Request) TimeOut() (land func()) {
	s := q.pop()
	s.done(stage.Result{Err: &pool.Error{Failure: pool.Timeout, Message: "timed out"}})
	return func() { q.rig.exchange(&s) }
}

// Finish takes all remaining steps, and returns Reply.
func (q *Request) Finish() string {
	for q.Busy() {
		q.Step(1)
	}
	return q.Reply
}

func (q *Request) pop() step {
	s := q.steps[0]
	q.steps = q.steps[1:]
	return s
}

func (r *Rig) exchange(s *step) stage.Result {
	conn := r.conns[s.server]
	conn.Send(string(s.wire))
	var reply []byte
	for scanned := 0; ; {
		var piece [4096]byte
		n, err := conn.Read(piece[:])
		if err != nil {
			r.t.Fatal(err)
		}
		reply = append(reply, piece[:n]...)
		n, done, err := r.codec.Scan(&s.exchange, reply[scanned:])
		if err != nil {
			r.t.Fatalf("%q drew %q: %v", s.wire, reply, err)
		}
		if scanned += n; done {
			return stage.Result{Reply: reply, Failed: s.exchange.Failed}
		}
	}
}

var epoch = time.Now()

// Now implements stage.Env.
func (q *Request) Now() time.Duration { return time.Since(epoch) }

// Derive implements stage.Env.
func (q *Request) Derive(_ *stage.Op, wire []byte) *stage.Op {
	var req protocol.Request
	wire = bytes.Clone(wire)
	q.rig.codec.Parse(&protocol.ParseState{}, wire, &req)
	if req.Action != protocol.Forward {
		q.rig.t.Fatalf("the proxy would not forward %q", wire)
	}
	return &stage.Op{Command: req.Command, Wire: wire, Args: slices.Clone(req.Args), Keys: slices.Clone(req.Keys)}
}

type paths struct{ request *Request }

func (p paths) Path(_ *routing.Pool, key []byte) (move.Path, bool) {
	return p.request.rig.Path, !bytes.HasPrefix(key, []byte("stays"))
}

func (p paths) Recipients(home *routing.Pool, key []byte) []routing.Place {
	path, _ := p.Path(home, key)
	return []routing.Place{path.To}
}

func (p paths) Server(place routing.Place) stage.Server {
	return link{request: p.request, server: place.Server}
}

// link queues a request's steps for one server.
type link struct {
	stage.Server
	request *Request
	server  int
}

func (link) Connection() uint64 { return 0 }
func (link) Available() bool    { return true }

func (l link) Send(_ stage.Client, wire []byte, shape protocol.Shape, done stage.Done) {
	l.request.steps = append(l.request.steps, step{l.server, bytes.Clone(wire), protocol.Exchange{Shape: shape}, done})
}

func (l link) Handle(op *stage.Op, done stage.Done) {
	exchange := protocol.Exchange{Shape: op.Command.Shape}
	for _, key := range op.Keys {
		exchange.AddKey(key)
	}
	l.request.steps = append(l.request.steps, step{l.server, op.Wire, exchange, done})
}

// Sweep moves all of the old server's keys.
func (r *Rig) Sweep() (moved int, err error) {
	source := r.mover.Open(r.Path.From)
	defer source.Close()
	err = source.Scan(r.t.Context(), func(keys [][]byte) error {
		n, err := source.(move.Filler).Move(r.t.Context(), r.Path.To, keys)
		moved += n
		return err
	})
	return moved, err
}

// MoveOnCue sweeps one key, and calls cue on the test's goroutine before each of the
// sweep's sends reaches its server. If cue returns false the sweeper dies there.
func (r *Rig) MoveOnCue(key string, cue func() bool) error {
	table := *r.Path.From.Pool
	table.Servers = slices.Clone(table.Servers)
	asks := make(chan chan bool)
	for i := range table.Servers {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			r.t.Fatal(err)
		}
		defer listener.Close()
		go relay(listener, table.Servers[i].Address, asks)
		table.Servers[i].Address = listener.Addr().String()
	}
	ended := make(chan error)
	go func() {
		source := r.mover.Open(routing.Place{Pool: &table})
		_, err := source.(move.Filler).Move(r.t.Context(), routing.Place{Pool: &table, Server: 1}, [][]byte{[]byte(key)})
		source.Close()
		ended <- err
	}()
	for {
		select {
		case answer := <-asks:
			answer <- cue()
		case err := <-ended:
			return err
		}
	}
}

func relay(listener net.Listener, addr string, asks chan<- chan bool) {
	sweeper, err := listener.Accept()
	if err != nil {
		return
	}
	defer sweeper.Close()
	server, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	defer server.Close()
	go func() { _, _ = io.Copy(sweeper, server) }()
	piece, answer := make([]byte, 8192), make(chan bool)
	for {
		n, err := sweeper.Read(piece)
		if err != nil {
			return
		}
		if asks <- answer; !<-answer {
			return
		}
		if _, err := server.Write(piece[:n]); err != nil {
			return
		}
	}
}
