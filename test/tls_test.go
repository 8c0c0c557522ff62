package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gomodule/redigo/redis"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/rediscluster"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// certFiles is a self-signed certificate, which is its own authority and serves either end.
type certFiles struct {
	t         *testing.T
	cert, key string
}

// tlsMust is for making and reading certificates, never for what a proxy does.
func tlsMust[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func putSecret(t *testing.T, path, text string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// newCert is for 127.0.0.1 and cache.test.
func newCert(t *testing.T) certFiles {
	t.Helper()
	return newCertFor(t, []string{"cache.test"}, net.IPv4(127, 0, 0, 1))
}

func newCertFor(t *testing.T, names []string, ips ...net.IP) certFiles {
	t.Helper()
	dir, key := t.TempDir(), tlsMust(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		DNSNames: names, IPAddresses: ips, IsCA: true, BasicConstraintsValid: true,
	}
	write := func(kind string, der []byte) string {
		return putSecret(t, filepath.Join(dir, strings.Fields(kind)[0]), string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})))
	}
	return certFiles{
		t, write("CERTIFICATE", tlsMust(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))),
		write("PRIVATE KEY", tlsMust(x509.MarshalPKCS8PrivateKey(key))),
	}
}

func (c certFiles) overwriteWith(other certFiles) {
	putSecret(c.t, c.cert, string(tlsMust(os.ReadFile(other.cert))))
	putSecret(c.t, c.key, string(tlsMust(os.ReadFile(other.key))))
}

func (c certFiles) yaml() string { return fmt.Sprintf("cert_file: %q, key_file: %q", c.cert, c.key) }

// trusting is the tls section of a client with this certificate.
func (c certFiles) trusting(server certFiles, extra string) string {
	return fmt.Sprintf("tls: {ca_file: %q, %s, %s}", server.cert, c.yaml(), extra)
}

func (c certFiles) clientConfig(identity ...certFiles) *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(tlsMust(os.ReadFile(c.cert)))
	for _, own := range identity {
		config.Certificates = append(config.Certificates, tlsMust(tls.LoadX509KeyPair(own.cert, own.key)))
	}
	return config
}

func dialRedisTLS(t *testing.T, addr string, config *tls.Config) (redis.Conn, error) {
	conn, err := redis.Dial("tcp", addr, redis.DialUseTLS(true), redis.DialTLSConfig(config),
		redis.DialTLSHandshakeTimeout(testbed.Patience), redis.DialReadTimeout(testbed.Patience))
	if err == nil {
		t.Cleanup(func() { _ = conn.Close() })
		_, err = conn.Do("PING")
	}
	return conn, err
}

func mustDialRedisTLS(t *testing.T, addr string, config *tls.Config) redis.Conn {
	t.Helper()
	conn, err := dialRedisTLS(t, addr, config)
	if err != nil {
		t.Fatal(err)
	}
	return conn
}

func redisWithTLS(t *testing.T, own, clients certFiles) (secureAddr string) {
	secureAddr = testbed.FreeAddr(t)
	_, port, _ := net.SplitHostPort(secureAddr)
	testbed.Redis(t, "--tls-port", port, "--tls-cert-file", own.cert, "--tls-key-file", own.key, "--tls-ca-cert-file", clients.cert)
	return secureAddr
}

func TestMutualTLSFromClientToRedis(t *testing.T) {
	t.Parallel()
	client, own, backend := newCert(t), newCert(t), newCert(t)
	addr := redisWithTLS(t, backend, own)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing:   testbed.Routing(testbed.RedisPool("main", addr).With(own.trusting(backend, ""))),
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: fmt.Sprintf("tls: {%s, client_ca_file: %q}", own.yaml(), client.cert)}},
		Extra:     "limits: {stall_timeout: 1h}",
	})
	silent := testbed.Dial(t, proxy.Addr("main")) // holds up neither other clients nor shutdown
	c := mustDialRedisTLS(t, proxy.Addr("main"), own.clientConfig(client))
	value := strings.Repeat(rand.Text(), 150_000)
	if _, err := c.Do("SET", "big", value); err != nil {
		t.Fatal(err)
	}
	for range 4 {
		_ = c.Send("GET", "big")
	}
	values, err := redis.Strings(c.Do(""))
	if err != nil {
		t.Fatal(err)
	}
	for _, got := range values {
		if got != value {
			t.Fatalf("got %d bytes that differ from the %d stored", len(got), len(value))
		}
	}
	for _, config := range []*tls.Config{own.clientConfig(), own.clientConfig(backend)} {
		if _, err := dialRedisTLS(t, proxy.Addr("main"), config); err == nil {
			t.Error("served a client without the right certificate")
		}
	}
	plain := testbed.Dial(t, proxy.Addr("main"))
	plain.Send("PING\r\n")
	plain.ExpectClosed()
	proxy.AwaitLogged("does not look like a TLS handshake")
	proxy.Signal(syscall.SIGTERM)
	silent.ExpectClosed()
	if err := proxy.Wait(testbed.Patience); err != nil {
		t.Fatal(err)
	}
}

func TestTLSHandshakeHasADeadline(t *testing.T) {
	t.Parallel()
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing:   testbed.Routing(testbed.RedisPool("main", testbed.FreeAddr(t))),
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: "tls: {" + newCert(t).yaml() + "}"}},
		Extra:     "limits: {stall_timeout: 50ms}",
	})
	testbed.Dial(t, proxy.Addr("main")).ExpectClosed()
	proxy.AwaitLogged("TLS handshake failed")
}

func TestListenerCertificateIsReloaded(t *testing.T) {
	t.Parallel()
	own, next := newCert(t), newCert(t)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing:   testbed.Routing(testbed.RedisPool("main", testbed.FreeAddr(t))),
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: "tls: {" + own.yaml() + "}"}},
	})
	trustsOld := own.clientConfig()
	putSecret(t, own.key, "broken")
	proxy.AwaitLogged("cannot reload credentials")
	early := mustDialRedisTLS(t, proxy.Addr("main"), trustsOld)
	own.overwriteWith(next)
	proxy.AwaitLogged("credentials reloaded")
	mustDialRedisTLS(t, proxy.Addr("main"), next.clientConfig())
	if _, err := early.Do("PING"); err != nil {
		t.Fatalf("a connection from before the reload: %v", err)
	}
}

func TestBackendTLSFailuresNameTheirCause(t *testing.T) {
	t.Parallel()
	own, backend, other := newCert(t), newCert(t), newCert(t)
	addr := redisWithTLS(t, backend, own)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(
		testbed.RedisPool("named", addr).With(own.trusting(backend, "server_name: cache.test")),
		testbed.RedisPool("misnamed", addr).With(own.trusting(backend, "server_name: other.test")),
		testbed.RedisPool("untrusted", addr).With(own.trusting(other, "")),
		testbed.RedisPool("unwelcome", addr).With(other.trusting(backend, "")),
		testbed.RedisPool("missing", addr).With("tls: {ca_file: absent.pem}"),
	)})
	testbed.DialRedis(t, proxy.Addr("named")).Want("OK", "SET", "k", "v")
	for pool, cause := range map[string]string{
		"misnamed": "not other.test", "untrusted": "unknown authority", "unwelcome": "TLS: ", "missing": "absent.pem: no such file",
	} {
		testbed.DialRedis(t, proxy.Addr(pool)).Want(`(error) ERR server "s0" is unavailable`, "GET", "k")
		testbed.Eventually(t, "the cause for "+pool, func() bool {
			for line := range strings.Lines(proxy.Log()) {
				if strings.Contains(line, pool) && strings.Contains(line, cause) {
					return true
				}
			}
			return false
		})
	}
	other.overwriteWith(own)
	c := testbed.DialRedis(t, proxy.Addr("unwelcome"))
	testbed.Eventually(t, "the new certificate to be used", func() bool { return c.Do("GET", "k").Text == "v" })
}

func TestMutualTLSToMemcached(t *testing.T) {
	t.Parallel()
	own, backend := newCert(t), newCert(t)
	spec := localserver.Memcached(testbed.FreeAddr(t), "-Z", "-o",
		fmt.Sprintf("ssl_chain_cert=%s,ssl_key=%s,ssl_ca_cert=%s,ssl_verify_mode=2", backend.cert, backend.key, own.cert))
	spec.Ready = localserver.Answers(spec.Addr, "")
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(testbed.MemcachedPool("main", testbed.Start(t, spec).Addr).With(own.trusting(backend, ""))),
	})
	c, value := testbed.DialMemcached(t, proxy.Addr("main")), strings.Repeat(rand.Text(), 20_000)
	c.Set("k", value)
	if got, _ := c.Get("k"); got != value {
		t.Errorf("got %.100q", got)
	}
}

// The nodes' certificate has no IP address, so only their announced name verifies.
func TestClusterOverTLSByAnnouncedHostNames(t *testing.T) {
	t.Parallel()
	cert := newCertFor(t, []string{"localhost"})
	c := &redisCluster{T: t} // whose plain ports are for the test's own commands
	var securePorts, busPorts []string
	for range 2 {
		node := rediscluster.Node{Addr: testbed.FreeAddr(t), BusAddr: testbed.FreeAddr(t)}
		_, secure, _ := net.SplitHostPort(testbed.FreeAddr(t))
		_, bus, _ := net.SplitHostPort(node.BusAddr)
		securePorts, busPorts = append(securePorts, secure), append(busPorts, bus)
		c.nodes = append(c.nodes, testbed.Start(t, node.Spec("--tls-port", secure, "--tls-cluster", "yes",
			"--tls-cert-file", cert.cert, "--tls-key-file", cert.key, "--tls-ca-cert-file", cert.cert,
			"--cluster-announce-hostname", "localhost", "--cluster-preferred-endpoint-type", "hostname")))
	}
	for i, slots := range []string{"0 8191", "8192 16383"} {
		wantLast(t, c.node(i), "OK", fmt.Sprint("CLUSTER SET-CONFIG-EPOCH ", i+1), "CLUSTER ADDSLOTSRANGE "+slots)
	}
	c.node(1).Want("OK", "CLUSTER", "MEET", "127.0.0.1", securePorts[0], busPorts[0])
	for i := range c.nodes {
		node := c.node(i)
		testbed.Eventually(t, "the cluster to form", func() bool {
			return strings.Contains(node.Do("CLUSTER", "INFO").Text, "cluster_state:ok") && strings.Count(node.Do("CLUSTER", "NODES").Text, "localhost") == 2
		})
	}
	proxy := proxyOver(t, testbed.RedisPool("main").With("cluster: [localhost:"+securePorts[0]+"]", cert.trusting(cert, "")))
	client, subscriber := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, proxy.Addr("main"))
	client.Want("OK", "MSET", "a", "1", "b", "2") // on the second node and the first
	c.node(1).Want("1", "GET", "a")

	// A key that is absent from a migrating slot is asked for on the other node.
	m := c.beginMigration("c", 0, 1)
	client.Want("1", "RPUSH", "c", "x")
	c.node(1).Want("1", "CLUSTER", "COUNTKEYSINSLOT", m.slot)
	m.finish()
	client.Want("[c x]", "BLPOP", "c", "0")
	subscriber.Want("[ssubscribe c 1]", "SSUBSCRIBE", "c")
	client.Want("1", "SPUBLISH", "c", "news")
	wantNext(t, subscriber, "[smessage c news]")
	if _, status := proxy.Get("/v1/status"); !strings.Contains(status, "localhost:"+securePorts[1]) {
		t.Errorf("the status does not name the second node:\n%s", status)
	}
}

func TestMutualTLSToEtcd(t *testing.T) {
	t.Parallel()
	own, server, wrong := newCert(t), newCert(t), newCert(t)
	plain, secure := testbed.FreeAddr(t), testbed.FreeAddr(t)
	// The test itself talks to a second, plain address.
	etcd := testbed.Start(t, localserver.Etcd(plain, testbed.FreeAddr(t), "--listen-client-urls", "http://"+plain+",https://"+secure,
		"--cert-file", server.cert, "--key-file", server.key, "--client-cert-auth", "--trusted-ca-file", own.cert))
	f := &fleetBed{T: t, etcd: &testbed.EtcdServer{Server: etcd}}
	f.etcdctl("put", testbed.Prefix+"/routing", testbed.Routing(testbed.RedisPool("main", testbed.Redis(t).Addr)))

	misnamed := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: secure, EtcdExtra: own.trusting(server, "server_name: other.test"), Unready: true})
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: secure, EtcdExtra: wrong.trusting(server, "server_name: cache.test"), Unready: true})
	misnamed.AwaitLogged("not other.test")
	proxy.AwaitLogged("out of touch with etcd")
	wrong.overwriteWith(own)
	testbed.Eventually(t, "the new certificate to be used", func() bool {
		code, _ := proxy.Get("/readyz")
		return code == 200
	})
	testbed.DialRedis(t, proxy.Addr("main")).Want("OK", "SET", "k", "v")
}
