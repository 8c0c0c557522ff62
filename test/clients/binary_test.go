//go:build clients

package clients

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// These speak memcached's binary protocol, and log in as CACHE_USER if that is set.

func TestStockMemjs(t *testing.T)      { withAndWithoutLogin(t, script("node", "memjs.js")) }
func TestStockDalli(t *testing.T)      { withAndWithoutLogin(t, script("ruby", "dalli_job.rb")) }
func TestStockBmemcached(t *testing.T) { withAndWithoutLogin(t, script(python, "bmemcached_job.py")) }

func TestStockBinaryOnRequest(t *testing.T) {
	t.Setenv("BINARY", "1")
	t.Run("pylibmc", func(t *testing.T) { withAndWithoutLogin(t, script(python, "pylibmc_job.py")) })
	t.Run("php", func(t *testing.T) { withAndWithoutLogin(t, script("php", "php_memcached.php")) })
}

func withAndWithoutLogin(t *testing.T, job Job) {
	t.Setenv("CACHE_USER", "")
	OnMemcached(t, job, "flush")
	t.Run("login", func(t *testing.T) {
		t.Setenv("CACHE_USER", "app")
		t.Setenv("CACHE_PASSWORD", "correct horse")
		job(t, testbed.StartProxy(t, testbed.ProxyConfig{
			Routing:   testbed.Routing(testbed.MemcachedPool("main", testbed.Memcached(t).Addr, testbed.Memcached(t).Addr)),
			Listeners: []testbed.Listener{{Protocol: "memcached", Pool: "main", Extra: "allow: [flush], users: [{name: app, password_env: CACHE_PASSWORD}]"}},
		}).Addr("main"))
	})
}
