package e2e

import (
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

var soakFor = flag.Duration("soak", 0, "how long TestSoak goes on, beyond its first waves")

const (
	soakWaves = 4
	// soakHeapSlack covers the spare requests and buffers that a loop keeps.
	soakHeapSlack = 512 << 10
)

// A soak sends waves of clients at one proxy. Each wave is there for a routing
// edit, and then leaves in whatever state it is in.
type soak struct {
	*testing.T
	etcd             *testbed.EtcdServer
	proxy            *testbed.Proxy
	redis, memcached []string
	secureAddr       string
	secure           *tls.Config

	present        []net.Conn
	waves, clients int
}

func TestSoak(t *testing.T) {
	t.Parallel()
	s := startSoak(t)
	s.wave()
	s.wave()
	s.proxy.AwaitMetric(0, "cacheproxy_private_connections")
	baseline := s.usage()

	for began := time.Now(); s.waves < soakWaves || time.Since(began) < *soakFor; {
		s.wave()
		s.wave() // back to the same servers
	}
	s.proxy.AwaitMetric(0, "cacheproxy_private_connections")
	var after usage
	defer func() {
		t.Logf("%d clients and %d edits; before: %+v; after: %+v; resident: %.1f MiB",
			s.clients, s.waves, baseline, after, s.proxy.Metric("process_resident_memory_bytes")/(1<<20))
	}()
	testbed.Eventually(t, "the proxy to return to its baseline", func() bool {
		after = s.usage()
		return after.goroutines <= baseline.goroutines && after.descriptors <= baseline.descriptors &&
			after.heap <= baseline.heap+soakHeapSlack && after.buffered == 0
	})
	for _, addr := range s.redis {
		direct := testbed.DialRedis(t, addr)
		testbed.Eventually(t, "the servers to forget the clients", func() bool {
			return direct.Info("blocked_clients") == "0" && direct.Info("pubsub_channels") == "0" && direct.Info("tracking_clients") == "0"
		})
	}
}

func startSoak(t *testing.T) *soak {
	cert := newCert(t)
	s := &soak{T: t, etcd: testbed.Etcd(t), secureAddr: testbed.FreeAddr(t), secure: cert.clientConfig()}
	s.secure.ServerName = "cache.test"
	for range 3 {
		s.redis, s.memcached = append(s.redis, testbed.Redis(t).Addr), append(s.memcached, testbed.Memcached(t).Addr)
	}
	s.edit()
	s.proxy = testbed.StartProxy(t, testbed.ProxyConfig{Etcd: s.etcd.Addr, EtcdExtra: neverExpires, Extra: "pprof: true", Listeners: []testbed.Listener{
		{Protocol: "redis", Pool: "main"},
		{Protocol: "redis", Pool: "main", Addr: s.secureAddr, Extra: "tls: {" + cert.yaml() + "}"},
		{Protocol: "memcached", Pool: "items"},
	}})
	return s
}

// edit adds a server to each pool or takes it away again.
func (s *soak) edit() (revision int64) {
	n := 2 + s.waves%2
	return s.etcd.PutRouting(testbed.Routing(
		testbed.RedisPool("main", s.redis[:n]...).With("hot_keys: {pinned: [key0]}", "strays: delete"),
		testbed.MemcachedPool("items", s.memcached[:n]...).With("hot_keys: {pinned: [key0]}")))
}

type usage struct{ goroutines, descriptors, heap, buffered int }

// usage leaves out connections to servers, of which a loop keeps two at most
// and dials the second only on demand.
func (s *soak) usage() usage {
	// The text profile has the heap as just collected. A metric would add the 800 KB
	// of a gzip writer whenever the scrape needs a new one.
	const collect = "/debug/pprof/heap?gc=1&debug=1"
	s.proxy.Get(collect) // a sync.Pool survives one collection
	_, stats := s.proxy.Get(collect)
	_, stats, _ = strings.Cut(stats, "# HeapAlloc = ")
	var heap int
	if _, err := fmt.Sscan(stats, &heap); err != nil {
		s.Fatal(err)
	}
	// go_goroutines would count a varying number that gather the metrics.
	var goroutines int
	_, profile := s.proxy.Get("/debug/pprof/goroutine?debug=1")
	if _, err := fmt.Sscanf(profile, "goroutine profile: total %d", &goroutines); err != nil {
		s.Fatal(err)
	}
	metric := func(name string) int { return int(s.proxy.Metric(name)) }
	return usage{
		heap: heap, goroutines: goroutines, buffered: metric("cacheproxy_buffer_bytes"),
		descriptors: metric("process_open_fds") - metric("cacheproxy_server_connections"),
	}
}

// A visit sends some bytes, and waits until the replies end with others.
type visit struct{ send, await string }

func soakVisits(key, channel string) (redis, memcached []visit) {
	command, value := testbed.Command, strings.Repeat("v", 20<<10)
	set, store := command("SET", key, value), fmt.Sprintf("set %s 0 0 %d\r\n%s\r\n", key, len(value), value)
	return []visit{
			{},
			{set + command("MGET", key, "key0", "other") + command("ECHO", "done"), "done\r\n"},
			{set[:len(set)/2], ""},
			{strings.Repeat(command("GET", key), 20), ""},
			{command("PING") + command("BLPOP", channel, "0"), "+PONG\r\n"},
			{command("BLPOP", channel, "0.001"), "*-1\r\n"},
			{command("SUBSCRIBE", channel), ":1\r\n"},
			{command("PSUBSCRIBE", channel+"*"), ":1\r\n"},
			{command("WATCH", key) + command("MULTI") + set, "+QUEUED\r\n"},
			{command("HELLO", "3") + command("CLIENT", "TRACKING", "ON") + command("STRLEN", key) + command("ECHO", "done"), "done\r\n"},
			{"*1\r\n$x\r\n", "\r\n"},
		}, []visit{
			{store + "get " + key + " key0 other\r\n", "END\r\n"},
			{store[:len(store)/2], ""},
			{strings.Repeat("get "+key+"\r\n", 20), ""},
		}
}

func (s *soak) wave() {
	s.waves++
	for i := range 4 {
		redis, memcached := soakVisits(fmt.Sprint("key", i), fmt.Sprint("channel", s.waves, ":", i))
		for _, v := range redis {
			s.pay(s.dial(s.proxy.Addr("main")), v)
			s.pay(tls.Client(s.dial(s.secureAddr), s.secure), v)
		}
		for _, v := range memcached {
			s.pay(s.dial(s.proxy.Addr("items")), v)
		}
		s.pay(s.dial(s.secureAddr), visit{send: "\x16\x03\x01"}) // the start of a handshake
	}
	// Half leave during the edit and half after it, and every third with a reset.
	revision := s.edit()
	for i, conn := range s.present {
		if i == len(s.present)/2 {
			s.proxy.AwaitRevision(revision)
		}
		if (i+s.waves)%3 == 0 {
			_ = conn.(*net.TCPConn).SetLinger(0)
		}
		_ = conn.Close()
	}
	s.clients, s.present = s.clients+len(s.present), nil
	s.proxy.AwaitMetric(0, "cacheproxy_client_connections")
}

func (s *soak) dial(addr string) net.Conn {
	conn, err := net.DialTimeout("tcp", addr, testbed.Patience)
	if err != nil {
		s.Fatal(err)
	}
	_ = conn.SetDeadline(time.Now().Add(testbed.Patience))
	s.present = append(s.present, conn)
	return conn
}

func (s *soak) pay(conn net.Conn, v visit) {
	_, err := io.WriteString(conn, v.send)
	var heard []byte
	for buffer := make([]byte, 32<<10); err == nil && !strings.HasSuffix(string(heard), v.await); {
		var n int
		n, err = conn.Read(buffer)
		heard = append(heard, buffer[:n]...)
	}
	if !strings.HasSuffix(string(heard), v.await) {
		s.Fatalf("%.100q was answered %.200q: %v", v.send, heard, err)
	}
}
