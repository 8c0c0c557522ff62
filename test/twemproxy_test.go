package e2e

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A nutcrackerPool is one pool of a nutcracker.yml.
type nutcrackerPool struct {
	name, listen string
	settings     []string
	servers      []string
}

const nutcrackerPassword = "open: #sesame"

func startNutcracker(t *testing.T, pools []nutcrackerPool) (server *testbed.Server, configPath string) {
	t.Helper()
	var config strings.Builder
	for _, p := range pools {
		if strings.HasPrefix(p.listen, "unix:") {
			p.listen += " 0662"
		}
		fmt.Fprintf(&config, "%s:\n  listen: %s\n  %s\n  servers:\n   - %s\n", p.name, p.listen, strings.Join(p.settings, "\n  "), strings.Join(p.servers, "\n   - "))
	}
	// Its addresses have no scheme.
	configPath = tempDocument(t, strings.ReplaceAll(config.String(), "unix:", ""))
	program := "nutcracker"
	if _, err := exec.LookPath("/usr/sbin/nutcracker"); err == nil { // on root's PATH only
		program = "/usr/sbin/nutcracker"
	}
	host, port, _ := net.SplitHostPort(testbed.FreeAddr(t))
	return testbed.Start(t, localserver.Spec{
		Program: program, Args: []string{"--conf-file", configPath, "--stats-addr", host, "--stats-port", port},
		Addr: pools[len(pools)-1].listen, // it opens them in order
	}), configPath
}

// dial returns functions that store a key with its pool's name, and look for that.
func (p nutcrackerPool) dial(t *testing.T) (set func(key string), has func(key string) bool) {
	settings := strings.Join(p.settings, "\n")
	if !strings.Contains(settings, "redis: true") {
		c := testbed.DialMemcached(t, p.listen)
		return func(key string) { c.Set(key, p.name) }, func(key string) bool { value, _ := c.Get(key); return value == p.name }
	}
	c := testbed.DialRedis(t, p.listen)
	if strings.Contains(settings, "redis_auth") {
		if reply := c.Do("GET", "k"); !strings.HasPrefix(reply.Text, "NOAUTH") {
			t.Errorf("%s let an unauthenticated client in: %v", p.name, reply)
		}
		c.Want("OK", "AUTH", nutcrackerPassword)
	}
	return func(key string) { c.Want("OK", "SET", key, p.name) }, func(key string) bool { return c.Do("GET", key).Text == p.name }
}

func (p nutcrackerPool) keys() (keys []string) {
	for i := range 20 {
		for _, shape := range []string{"%s:%d", "%s:{user%d}:cart", "%s:$%d$é{}"} {
			keys = append(keys, fmt.Sprintf(shape, p.name, i*7919))
		}
	}
	return keys
}

func TestImportFindsEveryKeyThatTwemproxyWrote(t *testing.T) {
	t.Parallel()
	redis := func(addr string, args ...string) string {
		return testbed.Start(t, localserver.Redis(addr, args...)).Addr
	}
	tcp, unix := func() string { return testbed.FreeAddr(t) }, func() string { return testbed.UnixAddr(t) }
	r1, r2, r3, socket1, socket2 := redis(tcp()), redis(tcp()), redis(tcp()), redis(unix()), redis(unix())
	locked1, locked2 := redis(tcp(), "--requirepass", nutcrackerPassword), redis(unix(), "--requirepass", nutcrackerPassword)
	m1, m2, m3 := testbed.Memcached(t).Addr, testbed.Memcached(t).Addr, testbed.Start(t, localserver.Memcached(unix())).Addr
	swapped, auth := redis(unix()), fmt.Sprintf("redis_auth: %q", nutcrackerPassword)
	pools := []nutcrackerPool{
		{"defaults", tcp(), []string{"redis: true"}, []string{r1 + ":1", r2 + ":1", r3 + ":1"}},
		{"tagged", tcp(), []string{"redis: true", `hash_tag: "{}"`, "hash: md5", "redis_db: 12"}, []string{r1 + ":3 srv10", r2 + ":1 srv9", r3 + ":2"}},
		{"modula", unix(), []string{"redis: true", "distribution: modula", "hash: crc16", "hash_tag: $$"}, []string{r2 + ":2 b", socket1 + ":1", r1 + ":3 a"}},
		{"sockets", tcp(), []string{"redis: true", "redis_db: 2"}, []string{socket1 + ":2", socket2 + ":1 named"}},
		{"auth", tcp(), []string{"redis: true", auth}, []string{locked1 + ":1", locked2 + ":2"}},
		{"auth_db", tcp(), []string{"redis: true", auth, "redis_db: 3", "preconnect: true"}, []string{locked1 + ":1 only"}},
		{"mixed", tcp(), []string{"redis: true", "redis_db: 5"}, []string{r1 + ":1", swapped + ":1"}},
		{"pages", tcp(), []string{"auto_eject_hosts: true", "timeout: 30000"}, []string{m1 + ":1", m2 + ":4 big", m3 + ":2"}},
		{"fragments", unix(), []string{"distribution: modula", "hash: murmur", `hash_tag: "{}"`}, []string{m3 + ":1 x", m1 + ":2", m2 + ":1"}},
	}
	eachKey := func(visit func(key string, set func(string), has func(string) bool)) {
		for _, p := range pools {
			set, has := p.dial(t)
			for _, key := range p.keys() {
				visit(key, set, has)
			}
		}
	}
	nutcracker, source := startNutcracker(t, pools)
	eachKey(func(key string, set func(string), _ func(string) bool) { set(key) })
	nutcracker.Kill()

	out, admin := filepath.Join(t.TempDir(), "new"), tcp()
	runCLI(t, "", "import", "twemproxy", source, "--out", out, "--admin", admin).
		want(0, "auth_db.redis_db: dropped", "sockets.redis_db: dropped", "auth_db.preconnect: no equivalent", "hot-key copying is off",
			"ACTION NEEDED: ", "keys on "+strings.TrimPrefix(swapped, "unix:")+" are in database 0", "SWAPDB 0 5")
	testbed.DialRedis(t, swapped).Want("OK", "SWAPDB", "0", "5")
	testbed.StartChecked(t, localserver.Spec{
		Program: testbed.Binary(t), Args: []string{"serve", "--config", filepath.Join(out, "cacheproxy.yaml")},
		Ready: localserver.ServesOK("http://" + admin + "/readyz"),
	})
	eachKey(func(key string, _ func(string), has func(string) bool) {
		if !has(key) {
			t.Errorf("%s is not found", key)
		}
	})
	if socket, err := os.Stat(strings.TrimPrefix(pools[2].listen, "unix:")); err != nil || socket.Mode().Perm() != 0o662 {
		t.Errorf("the socket's mode is not kept: %v, %v", socket, err)
	}
}
