package namespace

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	oneServer      = `servers: [{address: "a:1"}]`
	withNamespaces = oneServer + `, namespaces: [{pattern: "user:*:", max_ttl: 8s}]`
)

func tableWith(t *testing.T, settings string) *routing.Table {
	t.Helper()
	table, err := routing.Parse([]byte("pools: {main: {protocol: redis, " + settings + "}}"))
	if err != nil {
		t.Fatal(err)
	}
	return table
}

// A bench is a loop and the stages below, which answer only when the test says.
type bench struct {
	stage.Env
	*testing.T
	stage     stage.Stage
	pool      *routing.Pool
	now       time.Duration
	iteration uint64
	verdict   stage.Verdict // on a write
	sent      []*stage.Op
	dones     []stage.Done
}

func newBench(t *testing.T) *bench {
	t.Parallel()
	table := tableWith(t, withNamespaces)
	b := &bench{T: t, pool: table.Pools[0]}
	b.stage = newLoop().Bind(b, &plan.View{Plan: &plan.Plan{}, Table: table}, b.pool, b)
	return b
}

func (b *bench) Now() time.Duration                                       { return b.now }
func (b *bench) Iteration() uint64                                        { return b.iteration }
func (b *bench) Sample(_ *stage.Op, _ []byte, done stage.Done) stage.Done { return done }

func (b *bench) Screen(access *stage.Access) stage.Verdict {
	if access.Command.Is(protocol.Write) && protocol.HoldsVersion(access.Key) {
		return b.verdict
	}
	return stage.Pass
}

func (b *bench) Derive(_ *stage.Op, wire []byte) *stage.Op {
	req := resp.Split(wire)[0]
	return &stage.Op{Route: stage.Route{Home: b.pool, Pool: b.pool}, Command: req.Command, Args: req.Args, Keys: req.Keys, Wire: wire}
}

func (b *bench) Handle(op *stage.Op, done stage.Done) {
	b.sent, b.dones = append(b.sent, op), append(b.dones, done)
}

func (b *bench) op(words string) *stage.Op {
	return b.Derive(nil, resp.AppendCommand(nil, strings.Fields(words)...))
}

func (b *bench) ask(words string) { b.stage.Handle(b.op(words), func(stage.Result) {}) }

// answer requires that the oldest request starts so.
func (b *bench) answer(want, reply string) {
	b.Helper()
	if len(b.sent) == 0 {
		b.Fatalf("nothing was sent, want %s", want)
	}
	op, done := b.sent[0], b.dones[0]
	b.sent, b.dones = b.sent[1:], b.dones[1:]
	if got := fmt.Sprintf("%s", op.Args)[1:]; !strings.HasPrefix(got, want) {
		b.Fatalf("%s was sent, want %s", got, want)
	}
	done(stage.Result{Reply: []byte(reply)})
}

const (
	versionKey = "user:1:~cacheproxy:namespace-v1"
	versionA   = "$12\r\nAAAAAAAAAAAA\r\n"
	versionB   = "$12\r\nBBBBBBBBBBBB\r\n"
	null       = "$-1\r\n"
)

func TestALookupIsSharedOnlyUntilItIsSent(t *testing.T) {
	b := newBench(t)
	b.ask("GET user:1:a")
	b.ask("GET user:1:b")
	b.iteration++
	b.ask("GET user:1:c")
	b.answer("GET "+versionKey, versionA)
	b.answer("GET "+versionKey, versionB)
	b.answer("GET user:1:a~cacheproxy:AAAA", null)
	b.answer("GET user:1:b~cacheproxy:AAAA", null)
	b.answer("GET user:1:c~cacheproxy:BBBB", null)
}

func TestAWriteWaitsForItsVersionsRenewal(t *testing.T) {
	b := newBench(t)
	for _, step := range []struct {
		now    time.Duration
		renews bool
	}{{0, true}, {999 * time.Millisecond, false}, {time.Second, true}} {
		b.now = step.now
		b.ask("SET user:1:a v")
		if b.answer("GET "+versionKey, versionA); step.renews {
			if len(b.sent) != 1 {
				t.Fatalf("%d requests were sent at once", len(b.sent))
			}
			b.answer("PEXPIRE "+versionKey, ":1\r\n")
		}
		b.answer("SET user:1:a~cacheproxy:AAAA", "+OK\r\n")
	}
}

func TestALookupThatLosesARaceTakesTheWinnersVersion(t *testing.T) {
	b := newBench(t)
	b.ask("GET user:1:a")
	b.answer("GET "+versionKey, null)
	b.answer("SET "+versionKey, null)
	b.answer("GET "+versionKey, versionB)
	b.answer("GET user:1:a~cacheproxy:BBBB", null)

	var result stage.Result
	b.stage.Handle(b.op("SET user:1:a v"), func(r stage.Result) { result = r })
	for range maxRounds {
		b.answer("GET "+versionKey, versionA)
		b.answer("PEXPIRE "+versionKey, ":0\r\n")
	}
	if result.Err != errContended {
		t.Errorf("endless deletes gave %+v", result)
	}
}

func TestNothingWritesAVersionThatIsHeld(t *testing.T) {
	b := newBench(t)
	b.verdict = stage.Hold
	for words, want := range map[string]stage.Verdict{"SET user:1:a v": stage.Hold, "GET user:1:a": stage.Claim, "SET user:1 v": stage.Pass} {
		op := b.op(words)
		if got := b.stage.Screen(&stage.Access{Route: op.Route, Command: op.Command, Key: op.Keys[0]}); got != want {
			t.Errorf("%s has the verdict %d, want %d", words, got, want)
		}
	}
	b.ask("GET user:1:a")
	b.answer("GET "+versionKey, null)
	b.answer("GET user:1:a~cacheproxy:", null)
}

func TestScreeningAllocatesNothing(t *testing.T) {
	table := tableWith(t, withNamespaces)
	b := &bench{T: t, pool: table.Pools[0]}
	s := newLoop().Bind(b, &plan.View{Plan: &plan.Plan{}, Table: table}, b.pool, b)
	for _, key := range []string{"user:1", "other:1:a", "user:1:a"} {
		access := &stage.Access{Command: anyWrite, Key: []byte(key)}
		if n := testing.AllocsPerRun(10, func() { s.Screen(access) }); n > 0 {
			t.Errorf("%s takes %v allocations", key, n)
		}
	}
}

func TestAnEditWaitsForTheSweepAndForEveryProxy(t *testing.T) {
	t.Parallel()
	from, to := tableWith(t, oneServer), tableWith(t, withNamespaces)
	if _, err := diff.Propose(from, tableWith(t, strings.Replace(withNamespaces, "a:1", "a:2", 1)), []string{"main"}); err == nil {
		t.Error("an edit may move keys and rename them at once")
	}
	change, err := diff.Propose(from, to, []string{"main"})
	if err != nil {
		t.Fatal(err)
	}
	published, members, nonce := &plan.Plan{}, []plan.Member{{ID: "a"}, {ID: "b"}}, 0
	// look is the leader's, while other steps may block the edit too.
	look := func(blocked bool, want string) {
		t.Helper()
		nonce++
		d := &feature.Draft{Plan: published, Next: new(*published), Table: from, Newest: plan.Document{Revision: 2}, Members: members, Complete: true, Nonce: fmt.Sprint(nonce)}
		if !blocked && !blocks(d, change) && !prepare(d, change) {
			d.Next.Routing = d.Newest
		}
		advance(d)
		got := fmt.Sprint("revision ", d.Next.Routing.Revision)
		if published = d.Next; published.Renaming != nil {
			got = fmt.Sprint("sweep ", published.Renaming.Sweep, " by ", published.Renaming.Sweeper, " holding ", published.Renaming.Holding)
		}
		if got != want {
			t.Fatalf("the plan has %s, want %s", got, want)
		}
	}
	look(false, "sweep 1 by a holding false")
	members[0].Renaming = plan.RenamingReport{Sweep: "1", Done: true}
	look(false, "sweep 1 by a holding false") // b may be of an earlier release
	members = members[1:]
	look(false, "sweep 3 by b holding false")
	members[0].Renaming = plan.RenamingReport{Sweep: "3"}
	look(false, "sweep 3 by b holding false")
	members[0].Renaming.Done = true
	look(false, "sweep 3 by b holding true")
	look(true, "sweep 3 by b holding false")
	look(false, "sweep 3 by b holding true")
	look(false, "revision 2")
}
