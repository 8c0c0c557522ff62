package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	// neverExpires outlasts a test, so a pass cannot come from a lease running out.
	neverExpires = "lease_ttl: 10m"
	expiresSoon  = "lease_ttl: 2s"

	misspeltRouting = "pools:\n  main:\n    protocol: redis\n    sevrers: []\n"
)

// A fleetBed is an etcd and two Redis servers, each of which answers GET
// whereami with its own name.
type fleetBed struct {
	*testing.T
	etcd    *testbed.EtcdServer
	servers map[string]*testbed.Server
}

func newFleetBed(t *testing.T) *fleetBed {
	f := newFileBed(t)
	f.etcd = testbed.Etcd(t)
	return f
}

func newFileBed(t *testing.T) *fleetBed {
	t.Parallel()
	f := &fleetBed{T: t, servers: map[string]*testbed.Server{"a": testbed.Redis(t), "b": testbed.Redis(t)}}
	for name, server := range f.servers {
		testbed.DialRedis(t, server.Addr).Want("OK", "SET", "whereami", name)
	}
	return f
}

func (f *fleetBed) routingTo(server string) string {
	return testbed.Routing(testbed.RedisPool("main", f.servers[server].Addr).With("reshard: swap"))
}

func (f *fleetBed) join(etcdExtra string) *testbed.Proxy {
	f.Helper()
	return testbed.StartProxy(f, testbed.ProxyConfig{Etcd: f.etcd.Addr, EtcdExtra: etcdExtra})
}

// pair starts two proxies that route to a.
func (f *fleetBed) pair(etcdExtra string) (leader, follower *testbed.Proxy) {
	f.Helper()
	f.etcd.PutRouting(f.routingTo("a"))
	return f.join(etcdExtra), f.join(etcdExtra)
}

// moveTo edits the document, and waits until the proxies have settled on it.
func (f *fleetBed) moveTo(server string, proxies ...*testbed.Proxy) {
	f.Helper()
	revision := f.etcd.PutRouting(f.routingTo(server))
	for _, p := range proxies {
		p.AwaitRevision(revision)
	}
	f.wantRoute(server, proxies...)
}

func (f *fleetBed) wantRoute(server string, proxies ...*testbed.Proxy) {
	f.Helper()
	for _, p := range proxies {
		testbed.DialRedis(f, p.Addr("main")).Want(server, "GET", "whereami")
	}
}

func (f *fleetBed) status(p *testbed.Proxy) (status admin.Status) {
	f.Helper()
	_, body := p.Get("/v1/status")
	f.must(json.Unmarshal([]byte(body), &status))
	return status
}

func (f *fleetBed) awaitRejection(p *testbed.Proxy, cause string) {
	f.Helper()
	testbed.Eventually(f, "a routing_error with "+cause, func() bool { return strings.Contains(p.Status().RoutingError, cause) })
}

func (f *fleetBed) wantReadyz(p *testbed.Proxy, want int) {
	f.Helper()
	if code, body := p.Get("/readyz"); code != want {
		f.Fatalf("/readyz gave %d %q, want %d", code, body, want)
	}
}

func (f *fleetBed) wantRefusal(p *testbed.Proxy) {
	f.Helper()
	f.wantReadyz(p, http.StatusServiceUnavailable)
	requireErrorReply(f.T, testbed.DialRedis(f, p.Addr("main")).Do("GET", "whereami"), "lost contact with its fleet")
}

func (f *fleetBed) etcdctl(args ...string) {
	f.Helper()
	cmd := exec.CommandContext(f.Context(), "etcdctl", append([]string{"--command-timeout=30s", "--endpoints", f.etcd.Addr}, args...)...)
	if output, err := cmd.CombinedOutput(); err != nil {
		f.Fatalf("etcdctl %s: %v\n%s", args[0], err, output)
	}
}

func (f *fleetBed) etcdRevision() int64 {
	f.Helper()
	response, err := f.etcd.Client.Get(f.Context(), testbed.Prefix, clientv3.WithCountOnly())
	f.must(err)
	return response.Header.Revision
}

// awaitChecks waits for an idle proxy to check on etcd so many times.
func (f *fleetBed) awaitChecks(p *testbed.Proxy, checks int) {
	f.Helper()
	for range checks {
		previous := 0.0
		testbed.Eventually(f, "the proxy's next check", func() bool {
			age := p.Metric("cacheproxy_etcd_contact_age_seconds")
			fell := age < previous && previous > 0.5
			previous = age
			return fell
		})
	}
}

// replaceEtcd starts etcd again on the data that fill puts in dir, if any.
func (f *fleetBed) replaceEtcd(fill func(dir string)) {
	f.etcd.Kill()
	dir := filepath.Join(f.TempDir(), "data")
	fill(dir)
	f.etcd.Args = append(f.etcd.Args, "--data-dir", dir)
	f.etcd.Restart()
}

func (f *fleetBed) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func TestFleetEtcdctlPutUnderLoadKeepsConnectionsAndOrder(t *testing.T) {
	f := newFleetBed(t)
	leader, follower := f.pair(neverExpires)
	// Each batch counts up on whichever server is current, so replies out of
	// order, or a request lost or run twice, show as a gap in one sequence.
	const base, batch = 1_000_000_000, 50
	type client struct {
		conn *testbed.RedisConn
		key  string
		last [2]int
	}
	var clients []*client
	for i, p := range []*testbed.Proxy{leader, leader, follower, follower} {
		c := &client{conn: testbed.DialRedis(t, p.Addr("main")), key: fmt.Sprint("counter", i), last: [2]int{0, base}}
		testbed.DialRedis(t, f.servers["b"].Addr).Want("OK", "SET", c.key, fmt.Sprint(base))
		clients = append(clients, c)
	}
	for edit := 1; edit <= 4; edit++ {
		target := edit % 2
		put := exec.CommandContext(t.Context(), "etcdctl", "--command-timeout=30s", "--endpoints", f.etcd.Addr,
			"put", testbed.Prefix+"/routing", f.routingTo([]string{"a", "b"}[target]))
		f.must(put.Start())
		arrived := map[*client]bool{}
		testbed.Eventually(t, "every client to reach the other server", func() bool {
			for _, c := range clients {
				c.conn.Send(strings.Repeat(testbed.Command("INCR", c.key), batch))
			}
			for _, c := range clients {
				for range batch {
					var count int
					_, err := fmt.Sscan(c.conn.Reply().String(), &count)
					f.must(err)
					server := count / base
					if c.last[server]++; count != c.last[server] || arrived[c] && server != target {
						t.Fatalf("edit %d: %s gave %d; expected counts %v", edit, c.key, count, c.last)
					}
					if server == target {
						arrived[c] = true
					}
				}
			}
			return len(arrived) == len(clients)
		})
		f.must(put.Wait())
	}
}

func TestFleetBarrierWaitsForRequestsInFlight(t *testing.T) {
	f := newFleetBed(t)
	leader, follower := f.pair(neverExpires)
	slow := testbed.DialRedis(t, follower.Addr("main"))
	direct := testbed.DialRedis(t, f.servers["a"].Addr)
	direct.Want("OK", "CLIENT", "PAUSE", "60000", "WRITE")
	slow.Send(testbed.Command("SET", "k", "v"))
	awaitBlocked(t, f.servers["a"], 1)

	second := f.etcd.PutRouting(f.routingTo("b"))
	for _, p := range []*testbed.Proxy{leader, follower} {
		p.AwaitMetric(float64(second), "cacheproxy_routing_revision")
		if p.Status().Settled {
			t.Fatal("settled with a request of the old plan in flight")
		}
	}
	third := f.etcd.PutRouting(f.routingTo("a"))
	f.wantRoute("b", leader, follower)
	if got := leader.Status().RoutingRevision; got != second {
		t.Fatalf("revision %d is in force; it should queue behind the barrier of %d", got, second)
	}

	direct.Want("OK", "CLIENT", "UNPAUSE")
	slow.Expect("+OK\r\n")
	follower.AwaitRevision(third)
	f.wantRoute("a", leader, follower)
}

func TestFleetKeepsLastGoodDocument(t *testing.T) {
	f := newFleetBed(t)
	good := f.etcd.PutRouting(f.routingTo("a"))
	first := f.join(neverExpires)
	f.etcd.PutRouting(misspeltRouting)
	f.awaitRejection(first, "line 4")
	first.AwaitMetric(1, "cacheproxy_routing_rejected")

	late := f.join(neverExpires)
	late.AwaitRevision(good)
	f.awaitRejection(late, "sevrers")
	late.AwaitLogged("sevrers")

	addr := f.servers["b"].Addr
	for cause, document := range map[string]string{
		"empty":           "",
		"UTF-8":           "pools: \xff",
		"does not define": testbed.Routing(testbed.RedisPool("other", addr)),
		"memcached pool":  testbed.Routing(testbed.MemcachedPool("main", addr)),
	} {
		f.etcd.PutRouting(document)
		f.awaitRejection(late, cause)
	}
	f.etcdctl("del", testbed.Prefix+"/routing")
	f.awaitRejection(late, "no routing document")
	f.wantRoute("a", first, late)

	f.moveTo("b", first, late)
	if cause := late.Status().RoutingError; cause != "" {
		t.Fatalf("routing_error is still %q", cause)
	}
}

func TestFleetIsNotBlockedByMisconfiguredNewcomer(t *testing.T) {
	f := newFleetBed(t)
	f.etcd.PutRouting(f.routingTo("a"))
	newcomer := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: f.etcd.Addr, EtcdExtra: neverExpires, Unready: true,
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "extra"}}})
	f.awaitRejection(newcomer, `"extra"`)
	f.moveTo("b", f.join(neverExpires))
	f.wantReadyz(newcomer, http.StatusServiceUnavailable)

	addr := f.servers["a"].Addr
	newcomer.AwaitRevision(f.etcd.PutRouting(testbed.Routing(testbed.RedisPool("main", addr).With("reshard: swap"), testbed.RedisPool("extra", addr))))
	testbed.DialRedis(t, newcomer.Addr("extra")).Want("a", "GET", "whereami")
}

func TestFleetOutlivesItsLeader(t *testing.T) {
	f := newFleetBed(t)
	leader, follower := f.pair(expiresSoon)
	leader.Kill()
	f.moveTo("b", follower)
	if status := f.status(follower); status.Leader != status.ID || len(status.Members) != 1 {
		t.Fatalf("the survivor should lead alone: %+v", status)
	}
}

func TestFleetDoesNotWaitOutLeasesOfStoppedProxies(t *testing.T) {
	f := newFleetBed(t)
	leader, follower := f.pair(neverExpires)
	leader.Signal(syscall.SIGTERM)
	f.must(leader.Wait(testbed.Patience))
	f.moveTo("b", follower)

	if runtime.GOOS != "linux" {
		return // this platform cannot prove that a predecessor is dead
	}
	follower.Restart()
	f.moveTo("a", follower)
}

func TestFleetWritesNothingWhenIdle(t *testing.T) {
	f := newFleetBed(t)
	leader, follower := f.pair(neverExpires)
	f.moveTo("b", leader, follower)
	f.awaitCandidates(2)
	f.awaitVersions(2)
	before := f.etcdRevision()
	f.awaitChecks(leader, 2)
	if after := f.etcdRevision(); after != before {
		t.Fatalf("an idle fleet took etcd from revision %d to %d", before, after)
	}
}

func TestFleetCatchesUpAfterCompaction(t *testing.T) {
	f := newFleetBed(t)
	f.etcd.PutRouting(f.routingTo("a"))
	relay := testbed.StartRelay(t, f.etcd.Addr)
	p := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: relay.Addr, EtcdExtra: neverExpires})
	relay.Cut()
	revision := f.etcd.PutRouting(f.routingTo("b"))
	f.etcdctl("put", "/elsewhere", "x")
	f.etcdctl("compact", "--physical", fmt.Sprint(f.etcdRevision()))
	relay.Heal()
	p.AwaitRevision(revision)
	f.wantRoute("b", p)
}

func TestFleetFollowsRestoredEtcd(t *testing.T) {
	f := newFleetBed(t)
	leader, follower := f.pair(expiresSoon)
	restored := leader.Status().RoutingRevision
	snapshot := filepath.Join(t.TempDir(), "snapshot")
	f.etcdctl("snapshot", "save", snapshot)
	f.moveTo("b", leader, follower)
	f.moveTo("b", leader, follower)
	before := f.status(leader).Plan.Number

	f.replaceEtcd(func(dir string) { f.etcdctl("snapshot", "restore", snapshot, "--data-dir", dir) })
	leader.AwaitRevision(restored)
	f.wantRoute("a", leader, follower)
	if after := f.status(leader).Plan.Number; after <= before {
		t.Fatalf("the plan went from %d back to %d", before, after)
	}
	f.moveTo("b", leader, follower)
}

func TestFleetRepublishesToEmptyEtcd(t *testing.T) {
	f := newFleetBed(t)
	f.etcd.PutRouting(f.routingTo("a"))
	earlier := f.join(expiresSoon)
	f.replaceEtcd(func(string) {})
	f.awaitRejection(earlier, "no routing document")
	late := f.join(expiresSoon)
	f.wantRoute("a", earlier, late)
	f.moveTo("b", earlier, late)
}

func TestFleetDetachesBehindBlackHole(t *testing.T) {
	f := newFleetBed(t)
	f.etcd.PutRouting(f.routingTo("a"))
	relay := testbed.StartRelay(t, f.etcd.Addr)
	serving := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: relay.Addr, EtcdExtra: expiresSoon})
	refusing := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: relay.Addr, EtcdExtra: expiresSoon + ", on_detach: refuse"})
	connected := f.join(expiresSoon)

	relay.BlackHole()
	serving.AwaitMetric(1, "cacheproxy_detached")
	serving.AwaitMetric(0, "cacheproxy_leader")
	f.wantRoute("a", serving)
	refusing.AwaitMetric(1, "cacheproxy_detached")
	f.wantRefusal(refusing)
	f.moveTo("b", connected)
	f.wantRefusal(serving)

	relay.Heal()
	serving.AwaitMetric(0, "cacheproxy_detached")
	refusing.AwaitMetric(0, "cacheproxy_detached")
	f.wantRoute("b", serving, refusing)
}

func TestFleetServesThroughEtcdDeath(t *testing.T) {
	f := newFleetBed(t)
	f.etcd.PutRouting(f.routingTo("a"))
	earlier := f.join(expiresSoon)
	f.etcd.Kill()
	late := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: f.etcd.Addr, EtcdExtra: expiresSoon, Unready: true})
	earlier.AwaitMetric(1, "cacheproxy_detached")
	f.wantRoute("a", earlier)
	f.wantReadyz(earlier, http.StatusOK)
	f.wantReadyz(late, http.StatusServiceUnavailable)
	if status := f.status(earlier); status.Settled || status.FleetError == "" {
		t.Fatalf("the status should admit that the fleet is unknown: %+v", status)
	}
	f.etcd.Restart()
	f.moveTo("b", earlier, late)
}

func TestFleetLogsInToEtcdOnceItsPasswordIsRight(t *testing.T) {
	f := newFleetBed(t)
	revision := f.etcd.PutRouting(f.routingTo("a"))
	f.etcdctl("user", "add", "root:sesame")
	f.etcdctl("auth", "enable")
	passwordFile := putSecret(t, filepath.Join(t.TempDir(), "password"), "wrong")
	p := testbed.StartProxy(t, testbed.ProxyConfig{
		Etcd: f.etcd.Addr, EtcdExtra: fmt.Sprintf("username: root, password_file: %q", passwordFile), Unready: true,
	})
	testbed.Eventually(t, "/readyz to name the cause", func() bool {
		_, body := p.Get("/readyz")
		return strings.Contains(body, "authentication failed")
	})
	putSecret(t, passwordFile, "sesame\r\n")
	p.AwaitRevision(revision)

	logins := f.etcd.Calls("Authenticate")
	f.awaitChecks(p, 2) // and so for renewals of the lease
	if more := f.etcd.Calls("Authenticate") - logins; logins == 0 || more > 0 {
		t.Fatalf("%v logins at the start, and %v while idle", logins, more)
	}
}

func TestFleetOfOneFollowsItsFile(t *testing.T) {
	f := newFileBed(t)
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: f.routingTo("a")})
	conn := testbed.DialRedis(t, p.Addr("main"))
	awaitRoute := func(server string) {
		t.Helper()
		testbed.Eventually(t, "routing to "+server, func() bool { return conn.Do("GET", "whereami").String() == server })
	}

	p.WriteRouting(f.routingTo("b")) // a rename
	awaitRoute("b")
	f.must(os.WriteFile(p.RoutingFile, []byte(misspeltRouting), 0o600))
	f.awaitRejection(p, "line 4")
	f.must(os.Remove(p.RoutingFile))
	f.awaitRejection(p, "no such file")
	f.wantRoute("b", p)
	for _, server := range []string{"a", "b"} {
		target := filepath.Join(t.TempDir(), "routing.yaml")
		f.must(os.WriteFile(target, []byte(f.routingTo(server)), 0o600))
		f.must(os.Symlink(target, p.RoutingFile+".link"))
		f.must(os.Rename(p.RoutingFile+".link", p.RoutingFile))
		awaitRoute(server)
	}
	p.SetRouting(f.routingTo("a")) // with SIGHUP
	f.wantRoute("a", p)

	p.Kill()
	p.WriteRouting(misspeltRouting)
	output, err := exec.CommandContext(t.Context(), p.Program, p.Args...).CombinedOutput()
	if err == nil || !strings.Contains(string(output), "routing.yaml: line 4") {
		t.Fatalf("starting on a bad file gave %v: %s", err, output)
	}
}

func TestSIGHUPRetriesARejectedFile(t *testing.T) {
	f := newFileBed(t)
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: f.routingTo("a")})
	moved := testbed.RedisPool("main", f.servers["b"].Addr).With("reshard: move", "strays: refuse")
	p.WriteRouting(strings.Replace(testbed.Routing(moved), "s0", "other", 1))
	f.awaitRejection(p, "stray")

	testbed.DialRedis(t, f.servers["b"].Addr).Want("OK", "FLUSHALL")
	p.Signal(syscall.SIGHUP)
	testbed.Eventually(t, "the key to move", func() bool {
		return testbed.DialRedis(t, f.servers["b"].Addr).Do("GET", "whereami").String() == "a"
	})
}
