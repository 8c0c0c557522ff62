// Package testbed gives tests real servers, the real cacheproxy binary and
// clients to drive them. Everything it starts ends with the test, and anything
// that goes wrong fails the test.
//
//	a, b := testbed.Redis(t), testbed.Redis(t)
//	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
//		Routing: testbed.Routing(testbed.RedisPool("main", a.Addr, b.Addr)),
//	})
//	c := testbed.DialRedis(t, proxy.Addr("main"))
//	c.Want("OK", "SET", "k", "v")
//	a.Pause()
//	reply := c.Do("GET", "k")
//	c.Send("PING\r\n")
//	c.Expect("+PONG\r\n")
//
// For a fleet, put the document in etcd instead:
//
//	etcd := testbed.Etcd(t)
//	revision := etcd.PutRouting(testbed.Routing(testbed.RedisPool("main", a.Addr)))
//	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr})
//	proxy.AwaitRevision(revision)
//
// A package that starts proxies needs
//
//	func TestMain(m *testing.M) { testbed.Main(m) }
package testbed

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

// Patience bounds every wait. It is long because only a failing test uses it up.
const Patience = 30 * time.Second

// Eventually waits until the condition holds.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 4 * time.Millisecond; !condition(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up after %v waiting for: %s", Patience, what)
		}
		time.Sleep(pause)
	}
}

// FreeAddr returns a loopback address that is this test's until it ends.
// Nothing listens on it.
func FreeAddr(t testing.TB) string {
	t.Helper()
	port, err := localserver.ReservePort()
	must(t, err)
	t.Cleanup(port.Release)
	return port.Addr
}

// UnixAddr returns an unused unix:/path address.
func UnixAddr(t testing.TB) string {
	t.Helper()
	// t.TempDir holds the test's name, which can overrun a socket path's 104 bytes.
	dir, err := os.MkdirTemp("", "sock")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return "unix:" + filepath.Join(dir, "s")
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
