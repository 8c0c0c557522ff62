//go:build upgrade

package upgrade

import (
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A store is a connection to a proxy. A miss is empty.
type store struct {
	set func(key, value string)
	get func(key string) string
}

func (f *fleet) dial(p *proxy) store {
	if f.protocol == protocol.Redis {
		c := testbed.DialRedis(f, p.Addr("main"))
		return store{func(key, value string) { c.Want("OK", "SET", key, value) }, func(key string) string { return c.Do("GET", key).Text }}
	}
	c := testbed.DialMemcached(f, p.Addr("main"))
	return store{c.Set, func(key string) string { value, _ := c.Get(key); return value }}
}

// Both releases must find each other's diverted keys, and delete those of a writer that has stopped.
func TestUpgradeDuringAnOutage(t *testing.T) {
	eachFleet(t, func(f *fleet) {
		a, b, c := f.proxies[0], f.proxies[1], f.proxies[2]
		f.replace(a, testbed.Binary(f))
		for _, p := range f.proxies {
			p.endTraffic() // an outage fails requests and hides keys, which the history would count
		}
		f.awaitInForce(f.apply(3, "timeout: 2s", "failover: {to: next, ttl: 1h}"))
		written := map[*proxy][]string{a: keys("new", 30), b: keys("old", 30), c: keys("stays", 30)}
		writeAll := func(value string) {
			for p, names := range written {
				conn := f.dial(p)
				for _, key := range names {
					conn.set(key, value)
				}
			}
		}
		count := func(p *proxy, value string) (n int) {
			conn := f.dial(p)
			for _, key := range slices.Concat(written[a], written[b], written[c]) {
				if conn.get(key) == value {
					n++
				}
			}
			return n
		}
		awaitOutages := func(want ...plan.OutageState) {
			for _, p := range f.proxies {
				testbed.Eventually(f, "the outage to move on", func() bool {
					status := f.status(p)
					return status.Settled && slices.EqualFunc(status.Outages, want, func(o plan.Outage, s plan.OutageState) bool { return o.State == s })
				})
			}
		}

		writeAll("before")
		f.servers[0].Pause()
		awaitOutages(plan.OutageDiverted)
		writeAll("during")
		f.restart(b, testbed.Binary(f))
		f.restart(a, testbed.Binary(f))
		awaitOutages(plan.OutageDiverted)
		for _, p := range f.proxies {
			if n := count(p, "during"); n != 90 {
				f.Errorf("a proxy finds %d of the 90 keys", n)
			}
		}

		f.servers[0].Resume()
		awaitOutages()
		for _, p := range f.proxies {
			if stale, deleted := count(p, "before"), count(p, ""); stale > 0 || deleted == 0 {
				f.Errorf("%d keys are stale, and %d were deleted", stale, deleted)
			}
		}
	})
}
