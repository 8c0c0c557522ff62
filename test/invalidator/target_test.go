package invalidator_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func (r *rig) file(text string) (path string) {
	path = filepath.Join(r.TempDir(), "file")
	must(r.T, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// One server that is down must not keep the others' keys stale.
func failingServer(r *rig) {
	r.createItems()
	healthy, failing := testbed.Redis(r.T), testbed.Redis(r.T)
	relay := testbed.StartRelay(r.T, failing.Addr)
	proxy := testbed.StartProxy(r.T, testbed.ProxyConfig{Threads: 1, Routing: testbed.Routing(testbed.RedisPool("main", healthy.Addr, relay.Addr))})
	r.target, r.cache = "protocol: redis, address: "+proxy.Addr("main"), testbed.DialRedis(r.T, proxy.Addr("main"))
	r.start(items)
	for id := range 20 {
		r.fill(fmt.Sprint("~:item:", 100+id))
	}
	near, far := testbed.DialRedis(r.T, healthy.Addr), testbed.DialRedis(r.T, failing.Addr)
	insert := func(keys []string) {
		for _, key := range keys {
			r.sql("INSERT INTO items VALUES (" + key[len(key)-3:] + ")")
		}
	}
	relay.Cut()
	insert(far.Keys())
	r.follower.AwaitUnready("deletes fail")
	insert(near.Keys())
	testbed.Eventually(r.T, "the healthy server's keys to go", func() bool { return len(near.Keys()) == 0 })
	relay.Heal()
	testbed.Eventually(r.T, "the other's keys to go", func() bool { return len(far.Keys()) == 0 })
	r.follower.AwaitReady()
}

func logins(r *rig) {
	const password = "hunter2secret"
	certificate, key := r.certificate()
	secure := fmt.Sprintf("tls: {cert_file: %s, key_file: %s}, users: [{name: app, password_file: %s}]", certificate, key, r.file(password))
	redis, memcached := testbed.Redis(r.T), testbed.Memcached(r.T)
	proxy := testbed.StartProxy(r.T, testbed.ProxyConfig{
		Threads:   1,
		Routing:   testbed.Routing(testbed.RedisPool("redis", redis.Addr), testbed.MemcachedPool("memcached", memcached.Addr)),
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "redis", Extra: secure}, {Protocol: "memcached", Pool: "memcached", Extra: secure}},
	})
	r.createItems()
	r.watch(items)
	target := func(protocol, address, tls, password string) {
		r.target = fmt.Sprintf("protocol: %s, address: %s, %s auth: {username: app, password_file: %s}", protocol, address, tls, r.file(password))
	}
	refused := func(text string) {
		r.Helper()
		if output, err := r.command("check"); err == nil || !strings.Contains(output, text) || strings.Contains(output, password) {
			r.Errorf("want a failure with %q and no password, got %v: %s", text, err, output)
		}
	}
	for _, protocol := range keys("redis memcached") {
		tls := "tls: {ca_file: " + certificate + "},"
		target(protocol, proxy.Addr(protocol), tls, password+"x")
		refused("was refused")
		target(protocol, proxy.Addr(protocol), tls, password)
		r.start(items)
		r.sql("UPDATE items SET n = n + 1")
		testbed.Eventually(r.T, "the deletes", func() bool { return r.follower.Metric("deletes_total") >= 3 })
		r.follower.Kill()
	}
	target("memcached", r.proxy.Addr("pages"), "", password)
	refused("the listener asks for no login")
}

// certificate makes a self-signed one for loopback.
func (r *rig) certificate() (certificateFile, keyFile string) {
	public, private, err := ed25519.GenerateKey(nil)
	must(r.T, err)
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(r.T, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	must(r.T, err)
	return r.file(string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))),
		r.file(string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
}
