package chaos

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	proxyCount, etcdCount = 3, 3
	// serverCount leaves a spare when every position in the pool is taken.
	serverCount = positions + 1

	// settleLimit allows for a server that flapped, and for a move that waited for it.
	settleLimit = 2 * time.Minute
)

// A rig is the fleet under test. Each proxy has a relay of its own to each server
// and each member of etcd.
type rig struct {
	clock
	t        *testing.T
	protocol protocol.Name
	observer *observer

	servers     []*testbed.Server
	serverLinks [proxyCount][]*testbed.Relay
	etcd        []*testbed.Server
	etcdData    string
	etcdLinks   [proxyCount][]*testbed.Relay
	proxies     []*testbed.Proxy
	daemons     int // the proxies after these are library members

	layout layout
	stored bool // etcd is known to have the layout
}

func serverName(i int) string { return fmt.Sprint("s", i) }

func startRig(t *testing.T, o options, c clock) *rig {
	r := &rig{clock: c, t: t, protocol: o.protocol, layout: o.firstLayout(), daemons: o.daemons()}
	endpoints := r.startEtcd()
	for range serverCount {
		r.servers = append(r.servers, testbed.Cache(t, o.protocol))
	}
	var admins []string
	var lease string
	if o.isBrief() {
		lease = fmt.Sprint("lease_ttl: ", briefLease)
	}
	for i := range proxyCount {
		var addrs []string
		for _, endpoint := range endpoints {
			link := testbed.StartRelay(t, endpoint)
			r.etcdLinks[i], addrs = append(r.etcdLinks[i], link), append(addrs, link.Addr)
		}
		var zone string
		if o.isReplicated() {
			zone = "zone: " + zoneName(i)
		}
		var program string
		if i >= r.daemons {
			program = "/proc/" + strconv.Itoa(os.Getpid()) + "/exe"
		}
		proxy := testbed.StartProxy(t, testbed.ProxyConfig{
			Program:   program,
			Extra:     zone,
			Etcd:      strings.Join(addrs, ","),
			EtcdExtra: lease,
			Listeners: []testbed.Listener{{Protocol: string(o.protocol), Pool: homePool}},
			Unready:   true, // a restart must not wait for an etcd that is down
		})
		r.proxies, admins = append(r.proxies, proxy), append(admins, proxy.Admin)
		r.linkToServers(i)
	}
	r.observer = startObserver(t, c, endpoints, admins)
	t.Cleanup(r.keepLogs)
	r.settle()
	return r
}

// linkToServers puts a proxy's relays in its working directory, which outlasts a
// restart. So one address in the document leads each proxy over a link of its own.
func (r *rig) linkToServers(proxy int) {
	for i, server := range r.servers {
		link := testbed.StartUnixRelay(r.t, server.Addr)
		r.serverLinks[proxy] = append(r.serverLinks[proxy], link)
		for _, name := range []string{serverName(i), serverName(i) + secondAddress} {
			if err := os.Symlink(strings.TrimPrefix(link.Addr, "unix:"), fmt.Sprintf("/proc/%d/cwd/%s", r.proxies[proxy].Pid(), name)); err != nil {
				r.t.Fatal(err)
			}
		}
	}
}

func (r *rig) linksTo(server int) (links []*testbed.Relay) {
	for _, ofProxy := range r.serverLinks {
		links = append(links, ofProxy[server])
	}
	return links
}

// keepLogs saves what explains a run, for go test -artifacts.
func (r *rig) keepLogs() {
	for i, proxy := range r.proxies {
		keep(r.t, proxyName(i)+".log", proxy.Log())
	}
	r.observer.note(func(e *evidence) { keep(r.t, "plans", e.describePlans(0, r.now())) })
}

func keep(t *testing.T, name, text string) {
	if err := os.WriteFile(filepath.Join(t.ArtifactDir(), name), []byte(text), 0o600); err != nil {
		t.Error(err)
	}
}

func (r *rig) startEtcd() (endpoints []string) {
	r.etcdData = r.t.TempDir()
	var peers, cluster []string
	for i := range etcdCount {
		peers = append(peers, testbed.FreeAddr(r.t))
		cluster = append(cluster, fmt.Sprintf("e%d=http://%s", i, peers[i]))
	}
	for i, peer := range peers {
		name := fmt.Sprint("e", i)
		spec := localserver.Etcd(testbed.FreeAddr(r.t), peer, "--name", name, "--data-dir", filepath.Join(r.etcdData, name),
			"--initial-cluster", strings.Join(cluster, ","), "--heartbeat-interval", "100", "--election-timeout", "500")
		spec.Ready = func() error { return nil } // no member is until most have started
		r.etcd, endpoints = append(r.etcd, testbed.Start(r.t, spec)), append(endpoints, spec.Addr)
	}
	return endpoints
}

// restartEtcdEmpty needs every member to be dead.
func (r *rig) restartEtcdEmpty() {
	if err := os.RemoveAll(r.etcdData); err != nil {
		r.t.Fatal(err)
	}
	for _, member := range r.etcd {
		member.Restart()
	}
	r.observer.followPlans()
	r.stored = false
}

func (r *rig) listeners() (addrs []string) {
	for _, proxy := range r.proxies {
		addrs = append(addrs, proxy.Addr(homePool))
	}
	return addrs
}

// store tries once to put the layout in etcd, which may be down.
func (r *rig) store() {
	ctx, cancel := context.WithTimeout(r.t.Context(), 500*time.Millisecond)
	defer cancel()
	_, err := r.observer.etcd.Put(ctx, testbed.Prefix+"/routing", r.layout.document(r.protocol))
	r.stored = err == nil
}

// settle requires the fleet to become whole again, with no help from an operator.
func (r *rig) settle() {
	deadline := time.Now().Add(settleLimit)
	for {
		if !r.stored {
			r.store()
		}
		status := r.unsettled()
		if r.stored && status == "" {
			return
		}
		if time.Now().After(deadline) {
			r.t.Fatalf("the fleet has not settled %v after its last fault was healed:\n%s", settleLimit, status)
		}
		time.Sleep(200 * time.Millisecond)
	}
}

// rejection says why a settled fleet has not taken the stored layout, if it has not.
func (r *rig) rejection() (cause string) {
	for _, proxy := range r.proxies[:r.daemons] {
		cause = cmp.Or(cause, proxy.Status().RoutingError)
	}
	return cause
}

// unsettled returns the status of a proxy that has not recovered, if any.
func (r *rig) unsettled() string {
	type pool struct {
		Replication struct {
			Short float64 `json:"short"`
		}
	}
	for _, member := range r.proxies[r.daemons:] {
		if _, err := fetch(member.Admin, "/readyz"); err != nil {
			return "a library member: " + err.Error()
		}
		if series, err := scrape(member.Admin); err != nil || series["cacheproxy_detached"] != 0 {
			return fmt.Sprint("a library member is detached, or silent: ", err)
		}
	}
	for _, proxy := range r.proxies[:r.daemons] {
		var status struct {
			Settled, Ready, Detached bool
			Outages, Members         []json.RawMessage
			Pools                    []pool
		}
		body, err := fetch(proxy.Admin, "/v1/status")
		if err == nil {
			err = json.Unmarshal([]byte(body), &status)
		}
		if err != nil {
			return err.Error()
		}
		short := slices.ContainsFunc(status.Pools, func(p pool) bool { return p.Replication.Short > 0 })
		if short || !status.Settled || !status.Ready || status.Detached || len(status.Outages) > 0 || len(status.Members) != proxyCount {
			return strings.Join(strings.Fields(body), " ")
		}
	}
	return ""
}
