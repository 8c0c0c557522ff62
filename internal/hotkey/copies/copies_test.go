package copies

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// rig stands in for the loop, to cue what real servers cannot: the end of an
// iteration, and a failure at a chosen step. Its owner is always the busier server.
type rig struct {
	stage.Env
	stage       stage.Stage
	now         time.Duration
	iteration   uint64
	owner, copy cuedServer
	answers     []string
}

type cuedServer struct {
	load    uint64
	waiting []stage.Done
}

func (s *cuedServer) Handle(_ *stage.Op, done stage.Done)  { s.waiting = append(s.waiting, done) }
func (s *cuedServer) Forward(_ *stage.Op, done stage.Done) { s.Handle(nil, done) }
func (s *cuedServer) Load() uint64                         { return s.load }
func (s *cuedServer) Connection() uint64                   { return 0 }
func (s *cuedServer) Available() bool                      { return true }

func (s *cuedServer) Send(_ stage.Client, _ []byte, _ protocol.Shape, done stage.Done) {
	s.Handle(nil, done)
}

func (s *cuedServer) finish(result stage.Result) {
	done := s.waiting[0]
	s.waiting = slices.Delete(s.waiting, 0, 1)
	done(result)
}

func (r *rig) Now() time.Duration          { return r.now }
func (r *rig) After(time.Duration, func()) {}
func (r *rig) Iteration() uint64           { return r.iteration }

func (r *rig) Server(_ *routing.Pool, index int) stage.Server {
	return []*cuedServer{&r.owner, &r.copy}[index]
}

var (
	hotName = []byte("user:1234:profile")
	getOp   = &stage.Op{
		Command: &protocol.Command{Name: "get", Traits: protocol.Repeatable},
		Args:    [][]byte{[]byte("get"), hotName}, Keys: [][]byte{hotName},
	}
	setOp = &stage.Op{Command: &protocol.Command{Name: "set", Traits: protocol.Write}, Keys: getOp.Keys}

	ownerValue = stage.Result{Reply: []byte("$1\r\nv\r\n")}
	copyValue  = stage.Result{Reply: []byte("$7\r\n$1\r\nv\r\n\r\n")}
	timedOut   = stage.Result{Err: &pool.Error{Failure: pool.Timeout, Message: "timeout"}}
	tooLarge   = stage.Result{Err: &pool.Error{Failure: pool.TooLarge, Message: "too large"}}
)

func newRig(state plan.CopyState) *rig {
	r := &rig{owner: cuedServer{load: 1}}
	table, err := routing.Parse([]byte(`pools: {main: {protocol: redis, placement: slots, servers: [
		{name: owner, address: "owner:1", slots: 0-16383}, {name: copy, address: "copy:1", slots: ""}]}}`))
	if err != nil {
		panic(err)
	}
	hot := plan.HotKey{Pool: "main", Key: hotName, Copies: []plan.Copy{{Server: "copy", State: state}}}
	r.stage = NewTracker("").Feature().Bind(r, &plan.View{Plan: &plan.Plan{Level: plan.Level, HotKeys: []plan.HotKey{hot}}, Table: table}, table.Pools[0], &r.owner)
	r.stage.Handle(getOp, func(stage.Result) {}) // a question's first asking goes to the owner
	r.owner.finish(ownerValue)
	return r
}

func (r *rig) start(op *stage.Op) {
	r.stage.Handle(op, func(result stage.Result) {
		if result.Err != nil {
			result.Reply = []byte(result.Err.Message)
		}
		r.answers = append(r.answers, string(result.Reply))
	})
}

func (r *rig) want(t *testing.T, atOwner, atCopy int, answers ...string) {
	t.Helper()
	if len(r.owner.waiting) != atOwner || len(r.copy.waiting) != atCopy || !slices.Equal(r.answers, answers) {
		t.Fatalf("%d at the owner, %d at the copy, answers %q; want %d, %d, %q",
			len(r.owner.waiting), len(r.copy.waiting), r.answers, atOwner, atCopy, answers)
	}
	r.answers = nil
}

const value = "$1\r\nv\r\n"

func TestOnlyUnsentReadsAreShared(t *testing.T) {
	r := newRig(plan.CopyActive)
	r.start(getOp)
	r.start(getOp)
	r.iteration++
	r.start(getOp)
	r.want(t, 0, 2)
	r.copy.finish(copyValue)
	r.want(t, 0, 1, value, value)
}

func TestOneClientsFailureIsNotShared(t *testing.T) {
	r := newRig(plan.CopyActive)
	r.start(getOp)
	r.start(getOp)
	r.copy.finish(tooLarge)
	r.owner.finish(tooLarge)
	r.want(t, 0, 1, "too large")
	r.copy.finish(copyValue)
	r.want(t, 0, 0, value)
}

func TestAFailedServerIsProbedBeforeItIsRead(t *testing.T) {
	r := newRig(plan.CopyActive)
	r.start(getOp)
	r.copy.finish(timedOut)
	r.owner.finish(ownerValue)
	r.want(t, 0, 0, value)
	for _, probe := range []stage.Result{timedOut, {Reply: []byte("+PONG\r\n")}} {
		r.start(getOp)
		r.owner.finish(ownerValue)
		r.want(t, 0, 0, value)
		r.now += failurePause
		r.start(getOp)
		r.owner.finish(ownerValue)
		r.want(t, 0, 1, value)
		r.copy.finish(probe)
	}
	r.start(getOp)
	r.want(t, 0, 1)
}

func TestEvenAFailedWriteClearsCopiesInEveryState(t *testing.T) {
	for _, state := range []plan.CopyState{plan.CopyAnnounced, plan.CopyActive, plan.CopyRetiring} {
		r := newRig(state)
		claims := func(op *stage.Op) bool {
			return r.stage.Screen(&stage.Access{Command: op.Command, Key: hotName}) == stage.Claim
		}
		if !claims(setOp) || claims(getOp) != (state == plan.CopyActive) {
			t.Errorf("%s: claims writes %t, reads %t", state, claims(setOp), claims(getOp))
		}
		r.start(setOp)
		r.want(t, 1, 0)
		r.owner.finish(timedOut)
		r.want(t, 0, 1)
		r.copy.finish(stage.Result{Reply: []byte(":1\r\n")})
		r.want(t, 0, 0, "timeout")
	}
}

func TestACopyHitAllocatesNothing(t *testing.T) {
	r := newRig(plan.CopyActive)
	if allocs := testing.AllocsPerRun(100, func() {
		r.stage.Screen(&coldAccess)
		r.stage.Handle(getOp, func(stage.Result) {})
		r.copy.finish(copyValue)
	}); allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

var coldAccess = stage.Access{Command: getOp.Command, Key: []byte("cold")}

func BenchmarkScreenColdKey(b *testing.B) {
	r, access := newRig(plan.CopyActive), coldAccess
	var keys [1024][]byte
	for i := range keys {
		keys[i] = fmt.Appendf(nil, "user:%d:profile", 10_000+i)
	}
	for i := 0; b.Loop(); i++ {
		access.Key = keys[i%len(keys)]
		r.stage.Screen(&access)
	}
}
