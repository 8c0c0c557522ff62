package e2e

import (
	"net"
	"strconv"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// Over TLS, a Redis at maxclients hangs up without a word, like a relay to a dead one.
func TestReshardWaitsForAFullSourceAndAbandonsADeadOne(t *testing.T) {
	t.Parallel()
	cert := newCert(t)
	secureRedis := func() (*testbed.Server, string) {
		addr := testbed.FreeAddr(t)
		_, port, _ := net.SplitHostPort(addr)
		return testbed.Redis(t, "--tls-port", port, "--tls-cert-file", cert.cert, "--tls-key-file", cert.key, "--tls-ca-cert-file", cert.cert), addr
	}
	only := func(name, addr string) string {
		return "pools: {main: {protocol: redis, reshard: move, " + cert.trusting(cert, "") + ", servers: [{name: " + name + ", address: '" + addr + "'}]}}"
	}
	first, firstAddr := secureRedis()
	_, secondAddr := secureRedis()
	relay := testbed.StartRelay(t, secondAddr)
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: only("first", firstAddr), Threads: 1})
	b, keys, direct := &reshardBed{T: t, speaks: protocol.Redis}, reshardKeys("k", 100), testbed.DialRedis(t, first.Addr)
	b.write(p.Addr("main"), keys, "v")

	direct.Want("OK", "CONFIG", "SET", "maxclients", "1")
	p.WriteRouting(only("second", relay.Addr))
	testbed.Eventually(t, "more tries than a dead source is given", func() bool {
		rejected, _ := strconv.Atoi(direct.Info("rejected_connections"))
		return rejected >= 16
	})
	direct.Want("OK", "CONFIG", "SET", "maxclients", "100")
	p.AwaitLogged("limit of clients")
	p.AwaitRevision(2)
	b.want(p.Addr("main"), keys, "v")

	relay.Cut()
	p.SetRouting(only("first", firstAddr))
	b.want(p.Addr("main"), keys, "")
}
