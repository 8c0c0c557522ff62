package copies

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A proxy of the first release would fill the copy all the same.
func TestNoTombstoneUntilTheFleetIsUpgraded(t *testing.T) {
	table, err := routing.Parse([]byte(`pools: {main: {protocol: redis, servers: [{address: "owner:1"}]}}`))
	if err != nil {
		t.Fatal(err)
	}
	s := &holder{pool: table.Pools[0], hosts: make([]host, 1)}
	for level, want := range map[int]bool{0: false, plan.Level: true} {
		p := &plan.Plan{Level: level, MinLevel: plan.Level}
		if got := s.tombstoneFor(p, plan.HotKey{Pool: "main", Key: hotName}, plan.Copy{}).host != nil; got != want {
			t.Errorf("at level %d, a tombstone is used: %v", level, got)
		}
	}
}
