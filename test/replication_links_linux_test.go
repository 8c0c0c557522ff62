package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// links has each proxy's own way to each server.
type links []map[string]*testbed.Relay

// relink gives the servers addresses that lead through each proxy's working directory.
func (b *zoneBed) relink() (all links) {
	document := b.document
	for _, p := range b.proxies {
		own := map[string]*testbed.Relay{}
		for name, server := range b.servers {
			own[name] = testbed.StartUnixRelay(b, server.Addr)
			if err := os.Symlink(strings.TrimPrefix(own[name].Addr, "unix:"), fmt.Sprintf("/proc/%d/cwd/%s", p.Pid(), name)); err != nil {
				b.Fatal(err)
			}
			document = strings.Replace(document, `"`+server.Addr+`"`, `"unix:/proc/self/cwd/`+name+`"`, 1)
		}
		all = append(all, own)
	}
	b.await(b.etcd.PutRouting(document))
	return all
}

func (l links) each(act func(*testbed.Relay), servers ...string) {
	for _, own := range l {
		for _, name := range servers {
			act(own[name])
		}
	}
}

// awaitVotes reads until so many proxies report every server as down.
func (b *zoneBed) awaitVotes(proxies int) {
	b.Helper()
	clients := []*testbed.MemcachedConn{b.dial(0), b.dial(1)}
	testbed.Eventually(b, "proxies to find every server down", func() bool {
		for _, c := range clients {
			c.Do("get k")
		}
		records, err := b.etcd.Client.Get(b.Context(), testbed.Prefix+"/members/", clientv3.WithPrefix())
		if err != nil {
			b.Fatal(err)
		}
		votes := 0
		for _, record := range records.Kvs {
			var member struct{ Record plan.Member }
			if json.Unmarshal(record.Value, &member) == nil && len(member.Record.Replicas.Down) == len(b.servers) {
				votes++
			}
		}
		return votes == proxies
	})
}

func TestReplicatedPoolLosesNothingToBrokenLinks(t *testing.T) {
	b := newZoneBed(t, 2, twoZones)
	links, keys := b.relink(), reshardKeys("k", 20)
	cut, heal := (*testbed.Relay).Cut, (*testbed.Relay).Heal
	b.setAll(0, keys, "old")

	t.Log("one proxy loses one server")
	verify := b.startLoad(reshardKeys("busy", 8))
	links[:1].each((*testbed.Relay).Stall, "b1")
	b.setAll(0, keys, "new")
	b.wantAll(keys, "new")
	links[:1].each(heal, "b1")
	b.awaitShort(false)
	verify()
	b.wantStored(keys, "new")

	t.Log("one proxy loses them all")
	links[:1].each(cut, twoZones...)
	b.awaitVotes(1)
	b.setAll(1, keys, "newer")

	t.Log("both do")
	links[1:].each(cut, twoZones...)
	b.awaitVotes(2)
	links.each(heal, twoZones...)
	b.awaitVotes(0)
	for proxy := range b.proxies {
		b.setAll(proxy, reshardKeys("after", 20), "v")
	}
	b.awaitShort(false)
	b.wantStored(keys, "newer")
}
