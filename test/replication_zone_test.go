package e2e

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

var zoneLosses = flag.Int("zone-losses", 0, "how often TestAZoneDiesWithItsProxy times each kind of loss")

// A zoneLoss kills the servers of one zone.
type zoneLoss struct {
	lease time.Duration
	proxy string // that dies with them: none, a follower or the leader
}

func TestAZoneDiesWithItsProxy(t *testing.T) {
	t.Parallel()
	losses := []zoneLoss{{2 * time.Second, "leader"}}
	if *zoneLosses > 0 {
		losses = append(losses, zoneLoss{2 * time.Second, "follower"},
			zoneLoss{5 * time.Second, "leader"}, zoneLoss{5 * time.Second, "follower"}, zoneLoss{5 * time.Second, "none"})
	}
	for _, loss := range losses {
		gaps := make([]time.Duration, max(*zoneLosses, 1))
		t.Run(fmt.Sprint(loss.lease, " ", loss.proxy), func(t *testing.T) {
			for i := range gaps {
				// The wait depends on when the lease was last renewed, which is every third of it.
				phase := loss.lease / 3 * time.Duration(i) / time.Duration(len(gaps))
				t.Run(fmt.Sprint(i), func(t *testing.T) { gaps[i] = loss.strike(t, phase) })
			}
		})
		slices.Sort(gaps)
		t.Logf("lease_ttl %v, %s dies: writes resumed after %v", loss.lease, loss.proxy, gaps)
	}
}

// strike returns how long writes stopped for. No read may fail or miss meanwhile.
func (z zoneLoss) strike(t *testing.T, phase time.Duration) time.Duration {
	b := newLeasedZoneBed(t, "lease_ttl: "+z.lease.String(), 2, twoZones)
	keys := reshardKeys("k", 20)
	b.setAll(0, keys, "old")
	time.Sleep(phase)

	lost := 0 // the first to join leads
	if z.proxy == "follower" {
		lost = 1
	}
	zone, began := []string{"a", "b"}[lost], time.Now()
	if z.proxy != "none" {
		b.proxies[lost].Kill()
	}
	b.servers[zone+"1"].Kill()
	b.servers[zone+"2"].Kill()
	b.proxies = slices.Delete(b.proxies, lost, lost+1)

	writer := b.dial(0)
	testbed.Eventually(t, "a write", func() bool {
		b.wantAll(keys[:4], "old")
		return writer.Do("set after 0 0 1", "v") == "STORED"
	})
	gap := time.Since(began).Round(10 * time.Millisecond)
	b.wantAll(keys, "old")
	b.setAll(0, keys, "new")
	b.wantAll(keys, "new")
	return gap
}
