//go:build upgrade

package upgrade

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// longLease outlasts any stall of the machine.
const longLease = "lease_ttl: 60s"

// A fleet has three proxies and four servers, with checked traffic to every proxy that serves.
type fleet struct {
	*testing.T
	protocol protocol.Name
	etcd     *testbed.EtcdServer
	servers  []*testbed.Server
	proxies  []*proxy
	load     *history.Load
	traffic  []history.Traffic
}

// A proxy keeps its addresses and its process file, whichever release it runs.
type proxy struct {
	*testbed.Proxy
	link        string // to its program
	stopTraffic []func()
}

func keys(prefix string, n int) (names []string) {
	for i := range n {
		names = append(names, fmt.Sprint(prefix, i))
	}
	return names
}

// eachFleet starts on the previous release, with the first proxy as leader and three servers.
func eachFleet(t *testing.T, test func(f *fleet)) {
	t.Parallel()
	testbed.Binary(t) // is built before the traffic starts
	for _, name := range []protocol.Name{protocol.Redis, protocol.Memcached} {
		t.Run(string(name), func(t *testing.T) {
			t.Parallel()
			f := &fleet{T: t, protocol: name, etcd: testbed.Etcd(t), load: history.NewLoad(t, name, 1)}
			for range 4 {
				f.servers = append(f.servers, testbed.Cache(t, name))
			}
			revision := f.apply(3)
			for range 3 {
				f.proxies = append(f.proxies, f.newProxy())
				f.proxies[0].AwaitRevision(revision)
			}
			// These are written once, so each miss is a key that the upgrade lost.
			kept := keys("kept", 200)
			for _, key := range kept {
				f.load.Set(f.proxies[0].Addr("main"), key, 0)
			}
			f.traffic = []history.Traffic{
				{Keys: []string{"viral"}, Readers: 3, Writers: 1, ReadPause: 4 * time.Millisecond, WritePause: 30 * time.Millisecond, ReadsPerWrite: 20},
				{Keys: keys("busy", 24), Readers: 1, Writers: 1, ReadPause: 100 * time.Millisecond, WritePause: 20 * time.Millisecond},
				{Keys: kept, Readers: 1, ReadPause: 400 * time.Millisecond},
			}
			for _, p := range f.proxies {
				f.startTraffic(p)
			}
			f.awaitCopiesInUse()
			test(f)
			f.verify(kept)
		})
	}
}

// apply stores a document with the first so many servers.
func (f *fleet) apply(servers int, settings ...string) (revision int64) {
	pool := testbed.Pool{Name: "main", Protocol: string(f.protocol)}
	for _, server := range f.servers[:servers] {
		pool.Servers = append(pool.Servers, server.Addr)
	}
	return f.etcd.PutRouting(testbed.Routing(pool.With("hot_keys: {min_rate: 20, copy_ttl: 200ms}").With(settings...)))
}

func (f *fleet) newProxy() *proxy {
	p := &proxy{link: filepath.Join(f.TempDir(), "cacheproxy")}
	must(f.T, os.Symlink(previous, p.link))
	p.Proxy = testbed.StartProxy(f, testbed.ProxyConfig{
		Program: p.link, Etcd: f.etcd.Addr, EtcdExtra: longLease, Extra: "pid_file: pid\nrestart_grace: 100ms",
		Listeners: []testbed.Listener{{Protocol: string(f.protocol), Pool: "main"}},
	})
	p.Ready = func() error { return nil } // the test says what to wait for
	// A successor is not this test's child, but stays in its predecessor's group.
	f.Cleanup(func() { _ = syscall.Kill(-p.Pid(), syscall.SIGKILL) })
	return p
}

func (f *fleet) startTraffic(p *proxy) {
	f.Helper()
	testbed.Eventually(f, "the proxy to be ready", func() bool { return f.status(p).Ready })
	for _, traffic := range f.traffic {
		p.stopTraffic = append(p.stopTraffic, f.load.Start(traffic, p.Addr("main")))
	}
}

func (p *proxy) endTraffic() {
	for _, stop := range p.stopTraffic {
		stop()
	}
	p.stopTraffic = nil
}

// install takes the traffic off a proxy, as a load balancer would, and replaces its program.
func (f *fleet) install(p *proxy, program string) {
	f.Helper()
	p.endTraffic()
	must(f.T, os.Remove(p.link))
	must(f.T, os.Symlink(program, p.link))
}

// stop ends a proxy, unless it has ended, and installs a program in its place.
func (f *fleet) stop(p *proxy, program string) {
	f.Helper()
	f.install(p, program)
	_ = p.Server.Server.Signal(syscall.SIGTERM)
	must(f.T, p.Wait(testbed.Patience))
}

// restart starts that program too, which need not become ready.
func (f *fleet) restart(p *proxy, program string) {
	f.Helper()
	f.stop(p, program)
	const registered = "registered with the fleet"
	before := strings.Count(p.Log(), registered)
	p.Restart()
	testbed.Eventually(f, "the proxy to register", func() bool { return strings.Count(p.Log(), registered) > before })
}

// replace is restart for a proxy that is to serve.
func (f *fleet) replace(p *proxy, program string) {
	f.Helper()
	f.restart(p, program)
	f.startTraffic(p)
	f.awaitCopiesInUse()
}

// reload is replace by a handover of the sockets, as a package's upgrade does it.
func (f *fleet) reload(p *proxy, program string) {
	f.Helper()
	f.install(p, program)
	p.Signal(syscall.SIGUSR2)
	must(f.T, p.Wait(testbed.Patience))
	f.startTraffic(p)
	f.awaitCopiesInUse()
}

func (f *fleet) status(p *proxy) (status admin.Status) {
	f.Helper()
	must(f.T, json.Unmarshal([]byte(p.StatusText()), &status))
	return status
}

func (f *fleet) ids(proxies ...*proxy) (ids []string) {
	for _, p := range proxies {
		ids = append(ids, f.status(p).ID)
	}
	slices.Sort(ids)
	return ids
}

func (f *fleet) awaitLeaderAmong(proxies ...*proxy) {
	f.Helper()
	testbed.Eventually(f, "the right proxy to lead", func() bool { return slices.Contains(f.ids(proxies...), f.status(proxies[0]).Leader) })
}

// awaitPrinted waits until this build's `cacheproxy status` has each of the texts.
func (f *fleet) awaitPrinted(texts ...string) {
	f.Helper()
	var out []byte
	defer func() {
		if f.Failed() {
			f.Logf("status last printed:\n%s", out)
		}
	}()
	testbed.Eventually(f, fmt.Sprintf("status to say %q", texts), func() bool {
		var err error
		out, err = exec.Command(testbed.Binary(f), "status", "--etcd", f.etcd.Addr, "--prefix", testbed.Prefix, "--window", "0").CombinedOutput()
		return err == nil && !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(string(out), text) })
	})
}

// awaitInForce waits until every proxy routes by a revision, and no key is moving.
func (f *fleet) awaitInForce(revision int64) {
	f.Helper()
	for _, p := range f.proxies {
		testbed.Eventually(f, fmt.Sprint("revision ", revision, " to be in force"), func() bool {
			status := f.status(p)
			return status.RoutingRevision == revision && status.Reshard == nil
		})
	}
}

// awaitCopiesInUse waits until each proxy with traffic has both read and cleared the hot key's copies.
func (f *fleet) awaitCopiesInUse() {
	f.Helper()
	for counter, by := range map[string]float64{"cacheproxy_hotkey_invalidations_total": 4, "cacheproxy_hotkey_copy_hits_total": 30} {
		before := map[*proxy]float64{}
		for _, p := range f.proxies {
			if p.stopTraffic != nil {
				before[p] = p.Metric(counter)
			}
		}
		for p, count := range before {
			testbed.Eventually(f, counter+" to grow", func() bool { return p.Metric(counter) >= count+by })
		}
	}
}

// keptOn counts the keys that were written once and are on a server.
func (f *fleet) keptOn(addr string) (count int) {
	f.Helper()
	if f.protocol == protocol.Redis {
		count, err := strconv.Atoi(testbed.DialRedis(f, addr).Do(append([]string{"EXISTS"}, keys("kept", 200)...)...).Text)
		must(f.T, err)
		return count
	}
	c := testbed.DialMemcached(f, addr)
	for _, key := range keys("kept", 200) {
		if _, found := c.Get(key); found {
			count++
		}
	}
	return count
}

// verify requires that no read was stale, no key was lost and no request failed.
func (f *fleet) verify(kept []string) {
	f.Helper()
	f.load.Verify()
	ops := f.load.Finish()
	for _, p := range f.proxies {
		if err := f.load.Err(p.Addr("main")); err != nil {
			f.Errorf("a request failed: %v", err)
		}
		if count := f.keptOn(p.Addr("main")); count != len(kept) {
			f.Errorf("a proxy finds %d of %d keys", count, len(kept))
		}
	}
	f.Logf("checked %d operations", len(ops))
}
