//go:build clients

package clients

import (
	"context"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// Debian's packages are installed for this Python, whichever comes first in PATH.
const python = "/usr/bin/python3"

func TestMain(m *testing.M) { testbed.Main(m) }

func TestStockRedisPy(t *testing.T) { OnRedis(t, script(python, "redis_py.py"), "split_transactions") }

func TestStockDjangoRedis(t *testing.T) {
	OnRedis(t, script(python, "django_cache.py", "django_redis.cache.RedisCache"), "split_transactions", "flush")
}

func TestStockCelery(t *testing.T) { OnRedis(t, script(python, "celery_job.py"), "split_transactions") }

func TestStockCeleryWithAHashTag(t *testing.T) { OnRedis(t, script(python, "celery_job.py", "tagged")) }

func TestStockNodeRedis(t *testing.T) { OnRedis(t, script("node", "node_redis.js")) }
func TestStockIoredis(t *testing.T)   { OnRedis(t, script("node", "ioredis.js")) }
func TestStockBullMQ(t *testing.T)    { OnRedis(t, script("node", "bullmq.js")) }
func TestStockRedisRb(t *testing.T)   { OnRedis(t, script("ruby", "redis_rb.rb")) }
func TestStockPhpredis(t *testing.T)  { OnRedis(t, script("php", "phpredis.php")) }

func TestStockPymemcache(t *testing.T)   { OnMemcached(t, script(python, "pymemcache_job.py"), "flush") }
func TestStockPylibmc(t *testing.T)      { OnMemcached(t, script(python, "pylibmc_job.py"), "flush") }
func TestStockPhpMemcached(t *testing.T) { OnMemcached(t, script("php", "php_memcached.php"), "flush") }

func TestStockDjangoPymemcache(t *testing.T) {
	OnMemcached(t, script(python, "django_cache.py", "django.core.cache.backends.memcached.PyMemcacheCache"), "flush")
}

func TestStockDjangoPylibmc(t *testing.T) {
	OnMemcached(t, script(python, "django_cache.py", "django.core.cache.backends.memcached.PyLibMCCache"), "flush")
}

func TestStockRedisCli(t *testing.T) {
	OnRedis(t, func(t *testing.T, addr string) {
		var load strings.Builder
		var keys []string
		for i := range 500 {
			keys = append(keys, fmt.Sprintf("item:%03d", i))
			load.WriteString(testbed.Command("SET", keys[i], strings.Repeat("x", i+1)))
		}
		load.WriteString(testbed.Command("RPUSH", "queue", "a", "b", "c"))
		wantText(t, tool(t, addr, load.String(), "redis-cli", "--pipe"), "errors: 0, replies: 501")
		wantText(t, tool(t, addr, "STRLEN item:041\nLINDEX queue 1\n", "redis-cli"), "42\nb\n")

		scanned := strings.Fields(tool(t, addr, "", "redis-cli", "--scan", "--pattern", "item:*"))
		slices.Sort(scanned)
		if !slices.Equal(slices.Compact(scanned), keys) {
			t.Errorf("--scan gave %q, want item:000 to item:499", scanned)
		}
		wantText(t, tool(t, addr, "", "redis-cli", "--bigkeys"),
			"Sampled 501 keys", "item:499", "has 500 bytes", "has 3 items", "500 strings with 125250 bytes")
		wantText(t, tool(t, addr, "", "redis-cli", "--memkeys"), "Sampled 501 keys", "500 strings with")
	})
}

func TestStockRedisBenchmark(t *testing.T) {
	OnRedis(t, func(t *testing.T, addr string) {
		out := tool(t, addr, "", "redis-benchmark", "-n", "200", "--csv")
		wantText(t, out, `"PING_INLINE"`, `"LRANGE_600`, `"MSET (10 keys)"`)
		if strings.Contains(out, "WARNING") || strings.Contains(strings.ToLower(out), "error") {
			t.Errorf("redis-benchmark complained:\n%s", out)
		}
		testbed.DialRedis(t, addr).Want("200", "GET", "counter:__rand_int__")
	})
}

// script makes a job of a file in testdata. It is given the host and the port
// after its own arguments, and prints "done" after its last check.
func script(interpreter string, args ...string) Job {
	return func(t *testing.T, addr string) {
		host, port, _ := net.SplitHostPort(addr)
		if out := execute(t, "", interpreter, slices.Concat(args, []string{host, port})); out != "done\n" {
			t.Errorf("the job warned or ended early:\n%s", out)
		}
	}
}

// tool runs a program that takes its server as -h and -p.
func tool(t *testing.T, addr, input, program string, args ...string) string {
	t.Helper()
	host, port, _ := net.SplitHostPort(addr)
	return execute(t, input, program, append([]string{"-h", host, "-p", port}, args...))
}

func execute(t *testing.T, input, program string, args []string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*testbed.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Stdin = "testdata", strings.NewReader(input)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%.4000s", cmd, err, out)
	}
	return string(out)
}

func wantText(t *testing.T, out string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(out, part) {
			t.Errorf("no %q in:\n%s", part, out)
		}
	}
}
