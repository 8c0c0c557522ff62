package diff

import (
	"fmt"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func twoSentinelPools(east, west, settings string) string {
	const pool = "{protocol: redis, servers: [{name: mymaster}], sentinel: [%s], %s}"
	return fmt.Sprintf("pools: {east: "+pool+", west: "+pool+"}", east, settings, west, "")
}

func TestMastersOfOneNameAreOneServerOnlyUnderOneSentinel(t *testing.T) {
	t.Parallel()
	for west, same := range map[string]bool{"'c:1'": false, "'c:1', 'b:1'": true} {
		if _, err := routing.Parse([]byte(twoSentinelPools("'a:1', 'b:1'", west, "mirror: {to: west}"))); (err != nil) != same {
			t.Errorf("a mirror to sentinels %s: %v", west, err)
		}
		from := mustParse(t, twoSentinelPools("'a:1', 'b:1'", west, ""))
		to := mustParse(t, twoSentinelPools("'a:1', 'b:1'", west, "prefixes: {x: west}"))
		if flows := Flows(from, to); (len(flows) == 0) != same {
			t.Errorf("a prefix to sentinels %s: %+v", west, flows)
		}
	}
}

func TestNewSentinelsMoveNoKeys(t *testing.T) {
	t.Parallel()
	from, to := mustParse(t, twoSentinelPools("'a:1'", "'b:1'", "")), mustParse(t, twoSentinelPools("'c:1'", "'b:1'", ""))
	if flows := Flows(from, to); len(flows) > 0 {
		t.Errorf("got %+v", flows)
	}
}
