package etcd

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const sentBytes = "etcd_network_client_grpc_sent_bytes_total"

// idlePath is a data path with nothing in flight.
type idlePath struct{}

func (idlePath) Apply(*plan.View) <-chan struct{} {
	drained := make(chan struct{})
	close(drained)
	return drained
}
func (idlePath) ServeUntil(time.Time)       {}
func (idlePath) TakeServersForDown(bool)    {}
func (idlePath) Topology() routing.Topology { return nil }

// A crowd is a fleet of members with no features but one, which lists the keys that they report.
type crowd struct {
	*testing.T
	etcd    *testbed.EtcdServer
	members []fleet.Node
	leave   []func()
}

func listReported(d *feature.Draft) bool {
	var keys []plan.HotKey
	for _, m := range d.Members {
		for _, report := range m.Reports {
			keys = append(keys, plan.HotKey{Pool: report.Pool, Key: []byte(m.ID)})
		}
	}
	d.Next.HotKeys = keys
	return len(keys) != len(d.Plan.HotKeys)
}

func newCrowd(t *testing.T, padding int) *crowd {
	t.Helper()
	c := &crowd{T: t, etcd: testbed.Etcd(t)}
	c.etcd.PutRouting(fmt.Sprintf("# %s\npools: {main: {protocol: redis, servers: [{address: %q}]}}", strings.Repeat("x", padding), testbed.Redis(t).Addr))
	return c
}

func (c *crowd) join(count int) {
	c.Helper()
	for range count {
		id := fmt.Sprintf("host%d-run", len(c.members))
		cfg := config.Etcd{Endpoints: []string{c.etcd.Addr}, Prefix: testbed.Prefix, LeaseTTL: time.Minute}
		n, err := NewNode(cfg, fleet.Options{
			Self: plan.Member{ID: id, AdminSocket: id, Level: plan.Level}, Path: idlePath{}, Steps: []feature.Step{{Advance: listReported}}, Log: zap.NewNop(),
		})
		if err != nil {
			c.Fatal(err)
		}
		ctx, cancel := context.WithCancel(context.Background())
		var running sync.WaitGroup
		running.Go(func() { n.Run(ctx) })
		leave := func() { cancel(); running.Wait() }
		c.Cleanup(leave)
		c.members, c.leave = append(c.members, n), append(c.leave, leave)
		testbed.Eventually(c, "a place in the election", func() bool {
			response, err := c.etcd.Client.Get(ctx, testbed.Prefix+"/election/", clientv3.WithPrefix(), clientv3.WithCountOnly())
			return err == nil && int(response.Count) == len(c.members) && n.State().View != nil
		})
	}
}

func (c *crowd) awaitAll(what string, done func(fleet.State) bool) {
	c.Helper()
	testbed.Eventually(c, what, func() bool {
		return !slices.ContainsFunc(c.members, func(n fleet.Node) bool { return !done(n.State()) })
	})
}

func (c *crowd) addHotKey(member int) {
	c.Helper()
	want := len(c.members[0].State().Plan.HotKeys) + 1
	c.members[member].Report(func(m *plan.Member) { m.Reports = []plan.Report{{Pool: "main"}} })
	c.awaitAll("the hot key", func(s fleet.State) bool { return len(s.Plan.HotKeys) == want })
}

func TestAHotKeySendsMembersOnlyTheChange(t *testing.T) {
	t.Parallel()
	const planSize, members = 100_000, 6
	c := newCrowd(t, planSize)
	c.join(members)
	c.addHotKey(0)
	before := c.etcd.Metric(sentBytes)
	c.addHotKey(1)
	// The leader's own watch has the whole plan.
	if sent := c.etcd.Metric(sentBytes) - before; sent > planSize*members/2 {
		t.Errorf("etcd sent %.0f bytes to %d members, of a plan of %d", sent, members, planSize)
	}
}

func TestAJoinCostsNoMoreInALargerFleet(t *testing.T) {
	t.Parallel()
	c := newCrowd(t, 0)
	// Keys that no member stands behind make the ranges long at little cost.
	lease, err := c.etcd.Client.Grant(t.Context(), 600)
	if err != nil {
		t.Fatal(err)
	}
	c.join(1)
	const others = 120
	var ops []clientv3.Op
	for i := range others {
		id := fmt.Sprintf("other%d-run", i)
		record := plan.Encode(&plan.Member{ID: id, Level: plan.Level, Host: strings.Repeat("x", 1000)})
		ops = append(ops, clientv3.OpPut(testbed.Prefix+"/members/"+id, record, clientv3.WithLease(lease.ID)))
	}
	if _, err := c.etcd.Client.Txn(t.Context()).Then(ops...).Commit(); err != nil {
		t.Fatal(err)
	}
	c.awaitAll("the census", func(s fleet.State) bool { return s.Proxies == others+1 })

	before := c.etcd.Metric(sentBytes)
	c.join(3)
	if sent := c.etcd.Metric(sentBytes) - before; sent > others*1000 {
		t.Errorf("etcd sent %.0f bytes for three joins, as if they read every member", sent)
	}
	// A count of their own would have been higher.
	c.awaitAll("the leader's census, which stands", func(s fleet.State) bool { return s.Proxies == others+1 })

	for _, leave := range c.leave[:3] {
		leave()
	}
	testbed.Eventually(t, "the last in a long line to lead", func() bool { return c.members[3].State().Leading })
}

// A leader of an earlier release writes the plan alone.
func TestFeedFollowsPlansWithAndWithoutChanges(t *testing.T) {
	t.Parallel()
	etcd := testbed.Etcd(t)
	k := newKeys(testbed.Prefix)
	s := &session{node: &node{Follower: &fleet.Follower{}, keys: k, dialer: dialer{config: config.Etcd{LeaseTTL: time.Minute}}}, ctx: t.Context(), client: etcd.Client}
	f, err := s.newPlanFeed()
	if err != nil {
		t.Fatal(err)
	}
	text := func(version string) string { return strings.Repeat("a plan ", 20) + version }
	put := func(version, base string) int64 {
		ops := []clientv3.Op{clientv3.OpPut(k.plan, text(version))}
		if base != "" {
			ops = append(ops, clientv3.OpPut(k.change, plan.Encode(plan.NewDelta([]byte(base), []byte(text(version))))))
		}
		response, err := s.write(nil, ops...)
		if err != nil {
			t.Fatal(err)
		}
		return response.Header.Revision
	}
	want := func(version string, onlyChanges bool, err error) {
		t.Helper()
		if got := string(f.stored.GetValue()); err != nil || got != text(version) || f.onlyChanges != onlyChanges {
			t.Fatalf("the feed has %q and onlyChanges %v, want %s and %v; error %v", got, f.onlyChanges, version, onlyChanges, err)
		}
	}
	receive := func() error {
		select {
		case response, open := <-f.changes:
			return f.apply(response, open)
		case <-time.After(testbed.Patience):
			return context.DeadlineExceeded
		}
	}
	twice := func(revision int64) error {
		if err := f.verify(revision); err != nil {
			return err
		}
		return f.verify(revision)
	}

	put("1", "")
	want("1", false, receive())
	put("2", text("1"))
	want("2", true, receive())
	reads := etcd.Calls("Range")
	put("3", text("2"))
	if want("3", true, receive()); etcd.Calls("Range") != reads {
		t.Error("a change that fitted caused a read")
	}
	put("4", "another "+text("base"))
	want("4", true, receive())
	want("5", false, twice(put("5", "")))
	put("6", text("5"))
	want("6", true, receive())

	f.changes, f.delivered = make(clientv3.WatchChan), false
	want("7", true, twice(put("7", text("6"))))
}
