package e2e

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestOnePoolsStuckRedirectDelaysNoOtherPool(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	patient := c.pool("timeout: 10m")
	patient.Name = "patient"
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Threads: 1, Routing: testbed.Routing(c.pool("timeout: 300ms"), patient)})
	misled := testbed.Command("EVAL", "return redis.error_reply('MOVED 1 "+testbed.FreeAddr(t)+"')", "1", "k")
	testbed.DialRedis(t, proxy.Addr("patient")).Send(misled)
	testbed.Eventually(t, "the first redirect", func() bool { return proxy.Metric("cacheproxy_cluster_redirects_total", "pool=patient") > 0 })

	client := testbed.DialRedis(t, proxy.Addr("main"))
	client.Send(misled)
	requireErrorReply(t, client.Reply(), "")
}
