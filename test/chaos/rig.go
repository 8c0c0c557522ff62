package chaos

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/localserver"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/testbed"
)

const (
	proxyCount, etcdCount, serverCount = 3, 3, 5

	poolName = "main"
	leaseTTL = 2 * time.Second
	copyTTL  = time.Second
	// settleLimit allows for a server that flapped and a placeholder that must expire.
	settleLimit = 2 * time.Minute
)

// A rig is the fleet under test. Proxies reach servers and etcd only through relays.
type rig struct {
	clock
	t        *testing.T
	protocol protocol.Name
	observer *observer

	servers     []*testbed.Server
	serverLinks []*testbed.Relay
	etcd        []*testbed.Server
	etcdData    string
	etcdLinks   [proxyCount][]*testbed.Relay
	proxies     []*testbed.Proxy

	layout layout
	stored bool // etcd is known to have the layout
}

// A layout is what routing edits change.
type layout struct {
	weights   [serverCount]int // 0 leaves a server out
	placement string
	pinned    string
}

var firstLayout = layout{weights: [serverCount]int{1, 1, 1, 1}, placement: "ring", pinned: register(0)}

func serverName(i int) string { return fmt.Sprint("s", i) }

func startRig(t *testing.T, o options, c clock) *rig {
	r := &rig{clock: c, t: t, protocol: o.protocol, layout: firstLayout}
	endpoints := r.startEtcd()
	for range serverCount {
		server := testbed.Cache(t, o.protocol)
		r.servers, r.serverLinks = append(r.servers, server), append(r.serverLinks, testbed.StartRelay(t, server.Addr))
	}
	var admins []string
	for i := range proxyCount {
		var addrs []string
		for _, endpoint := range endpoints {
			link := testbed.StartRelay(t, endpoint)
			r.etcdLinks[i], addrs = append(r.etcdLinks[i], link), append(addrs, link.Addr)
		}
		proxy := testbed.StartProxy(t, testbed.ProxyConfig{
			Etcd:      strings.Join(addrs, ","),
			EtcdExtra: fmt.Sprintf("lease_ttl: %v, on_detach: %s", leaseTTL, o.onDetach),
			Listeners: []testbed.Listener{{Protocol: string(o.protocol), Pool: poolName}},
			Unready:   true, // a restart must not wait for an etcd that is down
		})
		r.proxies, admins = append(r.proxies, proxy), append(admins, proxy.Admin)
	}
	r.observer = startObserver(t, o, c, endpoints, admins)
	r.settle()
	return r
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
		addrs = append(addrs, proxy.Addr(poolName))
	}
	return addrs
}

func (r *rig) document() string {
	text := fmt.Sprintf(`pools:
  %s:
    protocol: %s
    placement: %s
    timeout: 300ms
    hot_keys: {min_rate: 100, copy_ttl: %v, pinned: [%q]}
    failover: {to: next, on_lost_track: flush}
    strays: delete
    reshard_rate: 200
    servers:
`, poolName, r.protocol, r.layout.placement, copyTTL, r.layout.pinned)
	for i, weight := range r.layout.weights {
		if weight > 0 {
			text += fmt.Sprintf("      - {name: %s, address: %q, weight: %d}\n", serverName(i), r.serverLinks[i].Addr, weight)
		}
	}
	return text
}

// store tries once to put the layout in etcd, which may be down.
func (r *rig) store() {
	ctx, cancel := context.WithTimeout(r.t.Context(), 500*time.Millisecond)
	defer cancel()
	_, err := r.observer.etcd.Put(ctx, testbed.Prefix+"/routing", r.document())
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
	for _, proxy := range r.proxies {
		cause = cmp.Or(cause, proxy.Status().RoutingError)
	}
	return cause
}

// unsettled returns the status of a proxy that has not recovered, if any.
func (r *rig) unsettled() string {
	for _, proxy := range r.proxies {
		var status struct {
			Settled, Ready, Detached bool
			Outages, Members         []json.RawMessage
		}
		_, body := proxy.Get("/v1/status")
		if err := json.Unmarshal([]byte(body), &status); err != nil {
			r.t.Fatal(err)
		}
		if !status.Settled || !status.Ready || status.Detached || len(status.Outages) > 0 || len(status.Members) != proxyCount {
			return body
		}
	}
	return ""
}
