package pool

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

func TestTargetsIncludeReplicasAndBothTablesOfAReshard(t *testing.T) {
	const before = `pools:
  main: {protocol: redis, servers: [{address: "a:1"}, {address: "b:1"}]}
  read: {protocol: redis, replica_reads: {mode: prefer_replica}, servers: [{address: "c:1", replicas: ["c:2", "c:3"]}]}
`
	const after = `pools:
  main: {protocol: redis, servers: [{address: "a:1"}, {address: "d:1"}]}
`
	p := &plan.Plan{Routing: plan.Document{Revision: 1, Text: before}}
	for _, want := range []int{5, 6} {
		view, err := plan.Compile(p, nil)
		if err != nil {
			t.Fatal(err)
		}
		if got := len(TargetsIn(view)); got != want {
			t.Errorf("%d servers, want %d", got, want)
		}
		p.Reshard = &plan.Reshard{Other: plan.Document{Revision: 2, Text: after}, Homes: []string{"main"}}
	}
}
