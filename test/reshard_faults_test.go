package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	// restingKeys are written once, so only the sweep moves them.
	restingKeys = 2000
	busyKeys    = 24

	// brakeID sorts after every proxy's, so that it is given no sweep.
	brakeID = "~brake"
)

// A reshardDrill takes a fleet through one reshard, and strikes in every phase.
// The test is itself a member, the brake: no barrier passes until it agrees.
type reshardDrill struct {
	*historyBed
	busy   []string
	lease  clientv3.LeaseID // the brake's
	braked plan.Generation  // the last plan that the brake agreed to
	stops  map[*testbed.Proxy]func()
}

func TestReshardSurvivesAFaultInEveryPhase(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*reshardDrill){
		"leader": func(d *reshardDrill) { d.replaceProxy(0) },
		"proxy":  func(d *reshardDrill) { d.replaceProxy(1) },
		"etcd":   func(d *reshardDrill) { d.etcd.Restart() },
	} {
		t.Run(name, func(t *testing.T) {
			eachHistoryBed(t, func(_ *testing.T, addr string) string { return addr }, func(b *historyBed) {
				(&reshardDrill{historyBed: b, stops: map[*testbed.Proxy]func(){}}).run(fault)
			})
		})
	}
}

func (d *reshardDrill) run(fault func(*reshardDrill)) {
	for i := range busyKeys {
		d.busy = append(d.busy, fmt.Sprint("busy", i))
	}
	// With a new placement too, every server that stays both gives and takes keys.
	// The rate leaves time to strike in the middle of the sweep.
	before, after := d.pool, d.pool.With("hot_keys: {mode: off}", "placement: rendezvous", "reshard_rate: 4000")
	before.Servers = before.Servers[:2]
	d.etcd.PutRouting(testbed.Routing(before.With("hot_keys: {mode: off}")))
	d.addProxy()
	d.addProxy()
	d.eachResting(d.proxies[0], true)
	lease, err := d.etcd.Client.Grant(d.Context(), 600)
	if err != nil {
		d.Fatal(err)
	}
	d.lease = lease.ID
	d.agree(d.plan())
	revision := d.etcd.PutRouting(testbed.Routing(after))

	phases := []plan.Phase{plan.PhaseChecking, plan.PhaseCopying, plan.PhaseHold, plan.PhasePurging}
	if d.isMemcached() {
		phases = []plan.Phase{plan.PhaseChecking, plan.PhaseAnnounced, plan.PhaseCopying, plan.PhaseHold, plan.PhasePurging}
	}
	for _, phase := range phases {
		reached := d.advanceTo(phase)
		if phase == plan.PhaseCopying {
			d.agree(reached)
			testbed.Eventually(d, "the sweep to begin", func() bool { return d.count(2) > 4*busyKeys })
			d.Logf("%s: striking with %d keys on the new server", phase, d.count(2))
		}
		fault(d)
	}
	testbed.Eventually(d, "the reshard to end", func() bool {
		p := d.plan()
		d.agree(p)
		return p.Reshard == nil
	})
	for _, p := range d.proxies {
		p.AwaitRevision(revision)
	}
	d.check()
}

func (d *reshardDrill) check() {
	settled := d.load.Len()
	testbed.Eventually(d, "traffic after the reshard", func() bool { return d.load.Len() > settled+50*busyKeys })
	d.load.Verify()
	for _, p := range d.proxies {
		if err := d.load.Err(p.Addr("main")); err != nil {
			d.Errorf("a request to a surviving proxy failed: %v", err)
		}
	}
	d.eachResting(d.proxies[1], false)
	// The slack is for busy keys.
	if total := d.count(0) + d.count(1) + d.count(2); total > restingKeys+restingKeys/10 {
		d.Errorf("the servers hold %d keys, so old owners have kept some of the %d", total, restingKeys)
	}
}

func (d *reshardDrill) isMemcached() bool { return d.pool.Protocol == string(protocol.Memcached) }

func (d *reshardDrill) addProxy() {
	traffic := history.Traffic{Keys: d.busy, Readers: 1, Writers: 2, ReadPause: 5 * time.Millisecond, WritePause: 20 * time.Millisecond}
	stop := d.load.Start(traffic, d.join(neverExpires))
	d.stops[d.proxies[len(d.proxies)-1]] = stop
}

// replaceProxy kills one; the oldest leads. It ends the lease rather than wait.
func (d *reshardDrill) replaceProxy(index int) {
	victim := d.proxies[index]
	var status struct{ ID string }
	if _, body := victim.Get("/v1/status"); json.Unmarshal([]byte(body), &status) != nil {
		d.Fatalf("/v1/status gave %q", body)
	}
	victim.Kill()
	d.stops[victim]()
	d.proxies = slices.Delete(d.proxies, index, index+1)
	d.inEtcd(func(ctx context.Context) error {
		member, err := d.etcd.Client.Get(ctx, testbed.Prefix+"/members/"+status.ID)
		if err == nil {
			_, err = d.etcd.Client.Revoke(ctx, clientv3.LeaseID(member.Kvs[0].Lease))
		}
		return err
	})
	d.addProxy()
}

// inEtcd retries, since etcd may have only just restarted.
func (d *reshardDrill) inEtcd(call func(context.Context) error) {
	d.Helper()
	testbed.Eventually(d, "etcd to answer", func() bool {
		ctx, cancel := context.WithTimeout(d.Context(), testbed.Patience)
		defer cancel()
		return call(ctx) == nil
	})
}

func (d *reshardDrill) plan() *plan.Plan {
	var stored *clientv3.GetResponse
	d.inEtcd(func(ctx context.Context) (err error) {
		stored, err = d.etcd.Client.Get(ctx, testbed.Prefix+"/plan")
		return err
	})
	p, err := plan.Decode[plan.Plan](stored.Kvs[0].Value)
	if err != nil {
		d.Fatal(err)
	}
	return p
}

func (d *reshardDrill) agree(p *plan.Plan) {
	if d.braked == p.Generation {
		return
	}
	d.braked = p.Generation
	d.inEtcd(func(ctx context.Context) error {
		record := plan.Encode(&plan.Member{ID: brakeID, Level: plan.Level, Drained: p.Generation})
		_, err := d.etcd.Client.Put(ctx, testbed.Prefix+"/members/"+brakeID, record, clientv3.WithLease(d.lease))
		return err
	})
}

// advanceTo returns the phase's first plan, whose barrier has not passed.
func (d *reshardDrill) advanceTo(phase plan.Phase) (p *plan.Plan) {
	d.Helper()
	testbed.Eventually(d, "the phase "+string(phase), func() bool {
		if p = d.plan(); p.Reshard != nil && p.Reshard.Phase == phase {
			return true
		}
		d.agree(p)
		return false
	})
	return p
}

// eachResting writes the resting keys, or else requires them all to hit.
func (d *reshardDrill) eachResting(p *testbed.Proxy, write bool) {
	d.Helper()
	const batch = 200
	c := testbed.Dial(d, p.Addr("main"))
	for first := 0; first < restingKeys; first += batch {
		var requests, replies strings.Builder
		for i := first; i < first+batch; i++ {
			key := fmt.Sprintf("rest%05d", i)
			request, reply := testbed.Command("GET", key), "$9\r\n"+key+"\r\n"
			switch {
			case d.isMemcached() && write:
				request, reply = "set "+key+" 7 0 9\r\n"+key+"\r\n", "STORED\r\n"
			case d.isMemcached():
				request, reply = "get "+key+"\r\n", "VALUE "+key+" 7 9\r\n"+key+"\r\nEND\r\n"
			case write:
				request, reply = testbed.Command("SET", key, key), "+OK\r\n"
			}
			requests.WriteString(request)
			replies.WriteString(reply)
		}
		c.Send(requests.String())
		c.Expect(replies.String())
	}
}

// count asks a server how many keys it holds.
func (d *reshardDrill) count(server int) (keys int) {
	c := testbed.Dial(d, d.pool.Servers[server])
	defer c.Close()
	request, format := "DBSIZE\r\n", ":%d"
	if d.isMemcached() {
		request, format = "stats\r\n", "STAT curr_items %d"
	}
	for c.Send(request); ; {
		if _, err := fmt.Sscanf(c.Line(), format, &keys); err == nil {
			return keys
		}
	}
}
