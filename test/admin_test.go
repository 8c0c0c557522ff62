package e2e

import (
	"net/http"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestHideKeys(t *testing.T) {
	t.Parallel()
	const key = "user:ada@example.com"
	pool := testbed.RedisPool("main", testbed.Redis(t).Addr).With(`hot_keys: {pinned: ["` + key + `"]}`)
	for name, hide := range map[string]bool{"false": false, "true": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool), Extra: "slow_log: 1ns\nhide_keys: " + name})
			testbed.DialRedis(t, proxy.Addr("main")).Do("GET", key)
			if lines := slowLines(t, proxy); len(lines) != 1 || (lines[0].Key == key) == hide {
				t.Errorf("the slow log has %+v", lines)
			}
			// A slip of the indentation makes the rejection quote the key.
			proxy.WriteRouting(testbed.Routing(pool.With(`"` + key + `": 1`)))
			testbed.Eventually(t, "the rejection and the pinned key", func() bool {
				_, keys := proxy.Get("/v1/hotkeys")
				return proxy.Status().RoutingError != "" && strings.Contains(keys, `"pinned": true`)
			})
			for _, path := range []string{"/v1/hotkeys", "/v1/status"} {
				if _, body := proxy.Get(path); strings.Contains(body, key) == hide {
					t.Errorf("%s gives %s", path, body)
				}
			}
		})
	}
}

func TestHideKeysCoversWhatAServerSaysOfItsCleaning(t *testing.T) {
	t.Parallel()
	b := newOneServerOutageBed(t)
	b.join(testbed.ProxyConfig{Etcd: b.etcd.Addr, Extra: "hide_keys: true"})
	b.divertAndRefuseCleaning("k")

	var status string
	testbed.Eventually(t, "the status to tell of trouble", func() bool {
		_, status = b.proxies[0].Get("/v1/status")
		return strings.Contains(status, `"trouble"`)
	})
	if strings.Contains(status, "NOREPLICAS") {
		t.Errorf("the status quotes the server:\n%s", status)
	}
}

func TestProfilesAreServedOnlyOnRequest(t *testing.T) {
	t.Parallel()
	routing := testbed.Routing(testbed.RedisPool("main", testbed.Redis(t).Addr))
	off := testbed.StartProxy(t, testbed.ProxyConfig{Routing: routing})
	on := testbed.StartProxy(t, testbed.ProxyConfig{Routing: routing, Extra: "pprof: true"})
	for _, path := range []string{"/debug/pprof/heap", "/debug/pprof/profile?seconds=1"} {
		if code, body := off.Get(path); code != http.StatusNotFound || !strings.Contains(body, "pprof: true") {
			t.Errorf("by default, %s gives %d %.100q", path, code, body)
		}
		if code, body := on.Get(path); code != http.StatusOK || !strings.HasPrefix(body, "\x1f\x8b") {
			t.Errorf("%s gives %d %.100q, want a gzipped profile", path, code, body)
		}
	}
}
