// Package clients runs ordinary jobs written with stock client libraries.
// The jobs in other languages are scripts in testdata, run by `make test-clients`.
package clients

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const shards = 3

// A Job uses the empty cache at addr and checks its own results.
type Job func(t *testing.T, addr string)

// OnRedis runs a job on each kind of Redis.
func OnRedis(t *testing.T, job Job, allow ...string) {
	EachRedis(t, func(t *testing.T, describe Describe) { run(t, job, allow, testbed.RedisPool, describe) })
}

// Describe says how to start a server.
type Describe func(addr string, args ...string) localserver.Spec

// EachRedis runs a subtest for each of the programs in CACHEPROXY_REDIS_SERVERS, which
// are separated by spaces, or else for redis-server.
func EachRedis(t *testing.T, test func(*testing.T, Describe)) {
	for _, program := range strings.Fields(cmp.Or(os.Getenv("CACHEPROXY_REDIS_SERVERS"), "redis-server")) {
		t.Run(strings.ReplaceAll(program, string(filepath.Separator), "_"), func(t *testing.T) {
			test(t, func(addr string, args ...string) localserver.Spec {
				spec := localserver.Redis(addr, args...)
				spec.Program = program
				return spec
			})
		})
	}
}

// OnMemcached runs a job on memcached.
func OnMemcached(t *testing.T, job Job, allow ...string) {
	t.Run("memcached", func(t *testing.T) { run(t, job, allow, testbed.MemcachedPool, localserver.Memcached) })
}

// run tries the job on one plain server too, so that a fault in the job cannot
// be taken for a fault in the proxy.
func run(t *testing.T, job Job, allow []string,
	describePool func(name string, addrs ...string) testbed.Pool,
	describeServer func(addr string, args ...string) localserver.Spec,
) {
	startServer := func(t *testing.T) string { return testbed.Start(t, describeServer(testbed.FreeAddr(t))).Addr }
	t.Run("plain", func(t *testing.T) { job(t, startServer(t)) })
	t.Run("proxy", func(t *testing.T) {
		addrs := make([]string, shards)
		for i := range addrs {
			addrs[i] = startServer(t)
		}
		pool := describePool("main", addrs...)
		if pool.Protocol == "redis" {
			pool = pool.With("databases: 3")
		}
		proxy := testbed.StartProxy(t, testbed.ProxyConfig{
			Routing: testbed.Routing(pool),
			Listeners: []testbed.Listener{{
				Protocol: pool.Protocol,
				Pool:     pool.Name,
				Extra:    fmt.Sprintf("allow: [%s]", strings.Join(allow, ", ")),
			}},
		})
		job(t, proxy.Addr(pool.Name))
	})
}
