package e2e

import (
	"context"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/client"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestAProxyLeadsALibraryMemberThatCameFirst(t *testing.T) {
	t.Parallel()
	etcd := testbed.Etcd(t)
	etcd.PutRouting(testbed.Routing(testbed.RedisPool("main", testbed.Redis(t).Addr, testbed.Redis(t).Addr)))
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	member, err := client.Join(ctx, client.Config{Etcd: client.Etcd{Endpoints: []string{etcd.Addr}}, Pools: []client.Pool{{Name: "main", Protocol: client.Redis}}})
	if err != nil {
		t.Fatal(err)
	}
	defer member.Close()
	rdb := redis.NewClient(&redis.Options{Dialer: member.Dialer("main"), ReadTimeout: testbed.Patience})
	defer rdb.Close()
	if err := rdb.MSet(t.Context(), "a", "1", "b", "2", "c", "3").Err(); err != nil {
		t.Fatal(err)
	}

	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr})
	c := testbed.DialRedis(t, proxy.Addr("main"))
	c.Want("1", "GET", "a")
	c.Want("3", "GET", "c")
	testbed.Eventually(t, "the proxy to lead a settled fleet", func() bool { return proxy.Metric("cacheproxy_leader") == 1 && proxy.Status().Settled })
	runCLI(t, "", "status", "--etcd", etcd.Addr).want(0, "it is a library member")
	runCLI(t, "", "top", "--etcd", etcd.Addr).want(0, "it is a library member")
}
