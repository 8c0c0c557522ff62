package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestClusterServesWholePoolCommands(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	p := &openPool{T: t, proxy: c.proxy("timeout: 10s", "hot_keys: {mode: copy, copy_ttl: 10m, pinned: [hot, warm]}")}
	client := testbed.DialRedis(t, p.proxy.Addr("main"))
	early, late := keyOn(0, "early"), keyOn(2, "late")
	keys := []string{"hot", "warm", early, late}
	client.Want("OK", "MSET", "hot", "v", "warm", "v", early, "v", late, "v")
	readCopies := func(want string) {
		t.Helper()
		for _, key := range []string{"hot", "warm"} {
			untilCounted(p.proxy, copyHitsMetric, func() { client.Want(want, "GET", key) })
		}
	}
	wantListed := func(when string) {
		t.Helper()
		want := slices.Sorted(slices.Values(keys))
		client.Want(fmt.Sprint(len(want)), "DBSIZE")
		if got := scanWholePool(client, "0", "COUNT", "500"); !slices.Equal(got, want) {
			t.Fatalf("%s, SCAN gave %d keys of %d", when, len(got), len(want))
		}
		if got := sortedNames(client.Do("KEYS", "*").Items); !slices.Equal(got, want) {
			t.Fatalf("%s, KEYS gave %d keys of %d", when, len(got), len(want))
		}
	}
	readCopies("v")
	wantListed("with copies")

	// The scan has left its first server when a key that it has not seen moves there.
	page := client.Do("SCAN", "0", "COUNT", "500").Items
	first := slices.IndexFunc(c.nodes, func(node *testbed.Server) bool {
		return !slices.ContainsFunc(c.nodes, func(other *testbed.Server) bool { return other.Addr < node.Addr })
	})
	moved, from := late, 2
	if first == from {
		moved, from = early, 0
	}
	if slices.Contains(sortedNames(page[1].Items), moved) {
		t.Fatalf("the scan did not begin at node %d", first)
	}
	m := c.beginMigration(moved, from, first)
	m.move(moved)
	wantListed("while a slot is half moved")
	m.finish()
	testbed.Eventually(t, "the old cursor to start over", func() bool {
		return slices.Contains(scanWholePool(client, page[0].Text, "COUNT", "500"), moved)
	})

	for primary := range c.nodes { // DBSIZE counts a large server in another way
		mset, tag := []string{"MSET"}, keyOn(primary, "tag")
		for i := range 2100 {
			keys = append(keys, fmt.Sprintf("{%s}%d", tag, i))
			mset = append(mset, keys[len(keys)-1], "v")
		}
		client.Want("OK", mset...)
	}
	wantListed("on large servers")

	client.Want("OK", "FLUSHALL")
	readCopies("(nil)")
	client.Want("0", "DBSIZE")
	client.Want("(nil)", "RANDOMKEY")
}
