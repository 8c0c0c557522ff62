package topology

import (
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const sampleNodes = `a :7001@17001 myself,master - 0 0 1 connected 0-99 101 [100->-b]
b ::1:7002@17002,cache-b,shard-id=x master - 0 0 2 connected 100 102-16383
c 127.0.0.1:7003@17003 slave b 0 0 2 connected
d 127.0.0.1:7004@17004 master,fail - 0 0 0 disconnected
e 127.0.0.1:7005@17005 master - 0 0 0 connected
f :0@0 master,noaddr - 0 0 0 disconnected
`

func TestShardsOfClusterNodes(t *testing.T) {
	members, err := parseClusterNodes(sampleNodes, "seed")
	if err != nil {
		t.Fatal(err)
	}
	shards, unsettled := shardsOf(members)
	want := []routing.Shard{
		{Name: "127.0.0.1:7005", Address: "127.0.0.1:7005"},
		{
			Name: "[::1]:7002", Address: "[::1]:7002", Slots: []routing.SlotRange{{First: 100, Last: 100}, {First: 102, Last: 16383}},
			Replicas: []routing.Replica{{Address: "127.0.0.1:7003", State: routing.ReplicaUnfit}},
		},
		{Name: "seed:7001", Address: "seed:7001", Slots: []routing.SlotRange{{First: 0, Last: 99}, {First: 101, Last: 101}}},
	}
	if unsettled || !slices.EqualFunc(shards, want, routing.Shard.Equal) {
		t.Errorf("got %+v, unsettled %v", shards, unsettled)
	}
}

func FuzzClusterNodes(f *testing.F) {
	f.Add(sampleNodes)
	table, err := routing.Parse([]byte("pools: {main: {protocol: redis, cluster: ['127.0.0.1:1']}}"))
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, text string) {
		members, err := parseClusterNodes(text, "seed")
		if err != nil {
			return
		}
		shards, _ := shardsOf(members)
		pool := table.Resolve(routing.Topology{"main": shards}).Pools[0]
		if err := routing.CheckDialAddress(pool.Servers[pool.Place([]byte("k"))].Address); err != nil {
			t.Error(err)
		}
	})
}
