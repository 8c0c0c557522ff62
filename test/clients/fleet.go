package clients

import (
	"slices"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A Fleet is proxies with cluster_mode, over three servers.
type Fleet struct {
	t       *testing.T
	Etcd    *testbed.EtcdServer
	Pool    testbed.Pool
	Proxies []*testbed.Proxy // those that run, in the order that they joined
}

// StartFleet returns once each of so many proxies advertises them all.
func StartFleet(t *testing.T, describe Describe, proxies int) *Fleet {
	f := &Fleet{t: t, Etcd: testbed.Etcd(t), Pool: testbed.RedisPool("main")}
	for range shards {
		f.Pool.Servers = append(f.Pool.Servers, testbed.Start(t, describe(testbed.FreeAddr(t))).Addr)
	}
	f.Etcd.PutRouting(testbed.Routing(f.Pool))
	for range proxies {
		f.Join()
	}
	return f
}

// Join adds a proxy, and waits until it is advertised.
func (f *Fleet) Join() {
	f.Proxies = append(f.Proxies, testbed.StartProxy(f.t, testbed.ProxyConfig{
		Etcd: f.Etcd.Addr, EtcdExtra: "lease_ttl: 3s", Threads: 1,
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: "cluster_mode: true, allow: [flush, keys]"}},
	}))
	f.AwaitMap()
}

// Stop ends a proxy with a signal, and returns once it has gone.
func (f *Fleet) Stop(index int, signal syscall.Signal) {
	proxy := f.Proxies[index]
	proxy.Signal(signal)
	if err := proxy.Wait(testbed.Patience); err != nil && signal != syscall.SIGKILL {
		f.t.Fatal(err)
	}
	f.Proxies = slices.Delete(f.Proxies, index, index+1)
}

// Addrs are those of the running proxies.
func (f *Fleet) Addrs() (addrs []string) {
	for _, proxy := range f.Proxies {
		addrs = append(addrs, proxy.Addr("main"))
	}
	return addrs
}

// AwaitMap waits until every proxy advertises just those that run.
func (f *Fleet) AwaitMap() {
	f.t.Helper()
	want := slices.Sorted(slices.Values(f.Addrs()))
	for _, addr := range want {
		c := testbed.DialRedis(f.t, addr)
		testbed.Eventually(f.t, "the map to have the running proxies", func() bool {
			return slices.Equal(slices.Sorted(slices.Values(Advertised(c))), want)
		})
		_ = c.Close()
	}
}

// Advertised returns the addresses in a node's CLUSTER SLOTS.
func Advertised(c *testbed.RedisConn) (addrs []string) {
	for _, slots := range c.Do("CLUSTER", "SLOTS").Items {
		node := slots.Items[2].Items
		addrs = append(addrs, node[0].Text+":"+node[1].Text)
	}
	return addrs
}
