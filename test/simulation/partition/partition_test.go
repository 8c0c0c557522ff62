// Package partition simulates the stamps. It needs no server: the clock is that of
// testing/synctest, and a seed decides every delay.
package partition

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/daemon/node"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const runTime = 12 * time.Second

var seeds = flag.Uint64("seeds", 25, "how many seeds each scenario runs")

// A partition is one run of the real leader, Stamper and Verifier on a modelled
// clock and modelled servers. One proxy is cut off from etcd, and the operator edits.
type partition struct {
	stampFlaws
	weather
	began   time.Time
	seed    uint64
	servers []*modelServer

	mu sync.Mutex
	// servesUntil is the cut-off proxy's deadline, and movedOn whether the edit is in force.
	servesUntil time.Time
	movedOn     bool
	stale       bool
	lapsed      bool
}

// stampFlaws each take one step out of the protocol.
type stampFlaws struct {
	noRoster, noWait, noMarks, oneRaised, oneConfirms, noPlaceholder, alwaysMayServe bool
}

// weather is what goes wrong in a run. Times count from its start, and the edit comes after a second.
type weather struct {
	size int // servers
	// proxyCut and leaderCut may be nil.
	proxyCut, leaderCut func(server int, at time.Duration) bool
	// linger is how long the proxy's writes stay in the network, with all that follows them.
	linger time.Duration
	// gusty stalls the proxy's links at random.
	gusty   bool
	flushes []time.Duration
	// restamps has a member of the new epoch put the stamps back after the last flush.
	restamps bool
}

func between(from, to time.Duration) func(int, time.Duration) bool {
	return func(_ int, at time.Duration) bool { return from <= at && at < to }
}

func randomWeather(seed uint64) weather {
	random := rand.New(rand.NewPCG(seed, 1))
	moment := func() time.Duration { return time.Duration(random.Int64N(int64(runTime))) }
	w := weather{size: 1 + random.IntN(4), gusty: true, restamps: random.IntN(2) == 0}
	w.proxyCut, w.leaderCut = between(moment(), moment()), between(moment(), moment())
	for range random.IntN(4) {
		w.flushes = append(w.flushes, moment())
	}
	slices.Sort(w.flushes)
	return w
}

type modelServer struct {
	mu    sync.Mutex
	items map[string]stamp.Item
	cas   uint64
}

// A modelLink delays calls. One that times out still runs.
type modelLink struct {
	server  *modelServer
	rewrite func([]byte) []byte
	isCut   func() bool
	linger  time.Duration
	gusty   bool

	mu      sync.Mutex
	random  *rand.Rand
	stalled time.Time
}

func (l *modelLink) call(stall time.Duration, run func()) error {
	if l.isCut() {
		return errors.New("cut")
	}
	l.mu.Lock()
	if l.gusty && l.random.IntN(30) == 0 {
		stall = time.Duration(l.random.Int64N(int64(runTime / 2)))
	}
	if until := time.Now().Add(stall); until.After(l.stalled) {
		l.stalled = until
	}
	there, back := max(time.Until(l.stalled), 0)+time.Duration(l.random.Int64N(5e6)), time.Duration(l.random.Int64N(5e6))
	l.mu.Unlock()
	answered := make(chan struct{})
	go func() {
		time.Sleep(there)
		l.server.mu.Lock()
		run()
		l.server.mu.Unlock()
		time.Sleep(back)
		close(answered)
	}()
	select {
	case <-answered:
		return nil
	case <-time.After(time.Second):
		return context.DeadlineExceeded
	}
}

func (l *modelLink) Get(key string) (stamp.Item, error) {
	var item stamp.Item
	if err := l.call(0, func() { item = l.server.items[key] }); err != nil {
		return stamp.Item{}, err
	}
	return item, nil
}

func (l *modelLink) Swap(key string, old stamp.Item, value []byte, _ time.Duration) (bool, error) {
	swapped := false
	err := l.call(l.linger, func() {
		if swapped = l.server.items[key].CAS == old.CAS; swapped {
			l.server.cas++
			l.server.items[key] = stamp.Item{Value: l.rewrite(value), CAS: l.server.cas}
		}
	})
	return err == nil && swapped, err
}

func (l *modelLink) Delete(string) error { return errors.ErrUnsupported }

var stampMark = regexp.MustCompile(`"mark":"\w+"`)

func (p *partition) links(table *routing.Table, who uint64, cut func(int, time.Duration) bool, linger time.Duration) stamp.Servers {
	servers := stamp.Servers{}
	for i, place := range table.Places() {
		servers[place.Location()] = &modelLink{
			server: p.servers[i], linger: linger, gusty: p.gusty && who == 1, random: rand.New(rand.NewPCG(p.seed, who<<8|uint64(i))),
			isCut: func() bool { return cut != nil && cut(i, time.Since(p.began)) },
			rewrite: func(value []byte) []byte {
				if p.noMarks {
					value = stampMark.ReplaceAll(value, []byte(`"mark":"same"`))
				}
				if p.noPlaceholder {
					value = bytes.Replace(value, []byte(`,"pending":true`), nil, 1)
				}
				return value
			},
		}
	}
	return servers
}

func (p *partition) serves() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Now().Before(p.servesUntil)
}

func (p *partition) note(until time.Time, movedOn bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lapsed = p.lapsed || !time.Now().Before(p.servesUntil); until.After(p.servesUntil) {
		p.servesUntil = until
	}
	p.movedOn = p.movedOn || movedOn
	p.stale = p.stale || p.movedOn && time.Now().Before(p.servesUntil)
}

// run takes the servers through an outage of etcd for all, or else through the partition.
func (p *partition) run(t *testing.T, outage bool) {
	ctx, stop := context.WithTimeout(t.Context(), runTime)
	defer time.Sleep(20 * time.Second) // for the calls that linger
	defer stop()
	p.began = time.Now()
	in := &leader.Input{Steps: node.Steps(), Members: []plan.Member{{ID: "leader", Level: plan.Level}}}
	in.Findings = &leader.Findings{Stamped: map[routing.Location]bool{}, Inspection: &plan.Inspection{}}
	var addresses []string
	for i := range p.size {
		addresses = append(addresses, fmt.Sprintf("{address: 'server:%d'}", i+1))
		p.servers = append(p.servers, &modelServer{items: map[string]stamp.Item{}})
	}
	edit := func(revision int64) {
		text := fmt.Sprintf("pools: {main: {protocol: redis, placement: modula, timeout: %ds, servers: [%s]}}", revision, strings.Join(addresses, ", "))
		in.Newest = leader.Parse(plan.Document{Revision: revision, Text: text})
	}
	edit(1)
	for _, place := range in.Newest.Table.Places() {
		in.Findings.Stamped[place.Location()] = true
	}
	in.Plan, in.InForce = leader.Next(in), in.Newest
	view := &plan.View{Plan: in.Plan, Table: in.InForce.Table}

	claim := in.Plan.Claim
	verifier := &stamp.Verifier{
		Servers: p.links(view.Table, 1, p.proxyCut, p.linger), Claims: []plan.Claim{claim},
		MayServe:  func() bool { return p.alwaysMayServe || p.serves() },
		Confirmed: func(until time.Time) { p.note(until, false) },
	}
	if p.oneConfirms {
		verifier.Claims[0].Witnesses = claim.Witnesses[:1]
	}
	p.servesUntil = time.Now().Add(time.Second) // the rest of its lease
	p.restamp(ctx, view.Table, claim)
	go verifier.Run(ctx)
	go p.flushServers(ctx, view.Table, claim)
	if time.Sleep(time.Second); outage {
		<-ctx.Done()
		p.note(time.Time{}, false)
		return
	}

	if !p.noRoster {
		in.Vanished = []plan.RosterEntry{{ID: "cut off", Claim: claim}}
	}
	stamper := &stamp.Stamper{Interval: 5 * time.Second, MayServe: func() bool { return true }, Log: zap.NewNop()}
	servers := p.links(view.Table, 2, p.leaderCut, 0)
	for edit(2); ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
		in.Members[0].Drained = in.Plan.Generation
		fence, raise := in.Fence()
		if p.oneRaised && len(fence) > 0 {
			fence[0].Witnesses = fence[0].Witnesses[:1]
		}
		stamper.SetGoal(ctx, stamp.Goal{View: view, Servers: servers, Raise: raise, Fence: fence})
		if len(fence) > 0 && (stamper.Fenced() || p.noWait && stamper.Report(map[routing.Location]bool{}) > claim.Epoch) {
			in.Vanished = nil
		}
		if len(in.Vanished) == 0 && in.InForce.Revision == 2 {
			break
		}
		if next := leader.Next(in); next != nil {
			in.Plan, in.InForce = next, leader.Parse(next.Routing, in.InForce, in.Newest)
			view = &plan.View{Plan: in.Plan, Table: in.InForce.Table}
			p.note(time.Time{}, next.Routing.Revision == 2)
		}
	}
	<-ctx.Done()
}

// restamp is a member that finds no stamps.
func (p *partition) restamp(ctx context.Context, table *routing.Table, claim plan.Claim) {
	ctx, stop := context.WithTimeout(ctx, 50*time.Millisecond)
	defer stop()
	member := &stamp.Verifier{Servers: p.links(table, 3, nil, 0), Claims: []plan.Claim{claim}, MayServe: func() bool { return true }, Confirmed: func(time.Time) {}}
	member.Run(ctx)
}

func (p *partition) flushServers(ctx context.Context, table *routing.Table, claim plan.Claim) {
	for _, at := range p.flushes {
		time.Sleep(time.Until(p.began.Add(at)))
		for _, server := range p.servers {
			server.mu.Lock()
			clear(server.items)
			server.mu.Unlock()
		}
	}
	if claim.Epoch++; p.restamps && time.Since(p.began) > 1500*time.Millisecond {
		p.restamp(ctx, table, claim)
	}
}

func play(t *testing.T, p *partition, outage bool) *partition {
	synctest.Test(t, func(t *testing.T) { p.run(t, outage) })
	return p
}

func TestACutOffProxyStopsBeforeTheFleetMovesOn(t *testing.T) {
	t.Parallel()
	movedOn := uint64(0)
	for seed := range *seeds {
		p := play(t, &partition{weather: randomWeather(seed), seed: seed}, false)
		if p.stale {
			t.Errorf("seed %d: the proxy served after the edit", seed)
		}
		if p.movedOn {
			movedOn++
		}
	}
	if 2*movedOn < *seeds {
		t.Errorf("the edit took effect in only %d of %d runs", movedOn, *seeds)
	}
}

func TestAFleetServesThroughAnOutageOfEtcd(t *testing.T) {
	t.Parallel()
	flushes := []time.Duration{100 * time.Millisecond, 3 * time.Second, 4 * time.Second}
	for name, w := range map[string]weather{
		"one server, flushed":            {size: 1, flushes: flushes},
		"one of three dead, and flushed": {size: 3, flushes: flushes, proxyCut: func(server int, _ time.Duration) bool { return server == 0 }},
		"all out of reach for a second":  {size: 2, proxyCut: between(3*time.Second, 4*time.Second)},
	} {
		if play(t, &partition{weather: w}, true).lapsed {
			t.Errorf("%s: the proxy stopped", name)
		}
	}
}

// Each flaw is run in the weather that its step is there for, and so is the whole protocol.
func TestBrokenStampsAreCaught(t *testing.T) {
	t.Parallel()
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		stampFlaws
		weather
	}{
		"no roster":               {stampFlaws{noRoster: true}, weather{size: 1}},
		"no wait after the raise": {stampFlaws{noWait: true}, weather{size: 1}},
		"no marks to show an unbroken wait": {stampFlaws{noMarks: true}, weather{
			size: 1, leaderCut: between(1900*ms, 6000*ms), flushes: []time.Duration{2000 * ms, 5700 * ms}, restamps: true, proxyCut: between(1100*ms, 2000*ms),
		}},
		"a raise on fewer than half": {stampFlaws{oneRaised: true}, weather{size: 3, leaderCut: func(server int, _ time.Duration) bool { return server > 0 }}},
		"a minority confirms":        {stampFlaws{oneConfirms: true}, weather{size: 3, leaderCut: func(server int, _ time.Duration) bool { return server == 0 }}},
		"no placeholder":             {stampFlaws{noPlaceholder: true}, weather{size: 1, linger: 6000 * ms, flushes: []time.Duration{200 * ms, 5500 * ms}}},
		"a stopped proxy puts a stamp back": {stampFlaws{alwaysMayServe: true}, weather{
			size: 1, proxyCut: between(500*ms, 6000*ms), flushes: []time.Duration{5900 * ms},
		}},
	} {
		if play(t, &partition{weather: c.weather}, false).stale {
			t.Errorf("%s: the whole protocol fails too", name)
		}
		if !play(t, &partition{stampFlaws: c.stampFlaws, weather: c.weather}, false).stale {
			t.Errorf("%s: no stale proxy", name)
		}
	}
}
