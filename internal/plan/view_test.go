package plan

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A leader rejects these edits, but one of an earlier release may have begun them.
func TestAnUnsafeReshardCompiles(t *testing.T) {
	t.Parallel()
	const (
		one = "servers: [{name: a, address: 'h:1'}]"
		two = "servers: [{name: a, address: 'h:1'}, {name: b, address: 'h:2'}]"
	)
	for _, pools := range []string{
		"main: {protocol: redis, reshard: swap, servers: [{address: 'h:9'}], prefixes: {'s:': second}}, second: {protocol: redis, " + one + "}",
		"main: {protocol: redis, reshard: swap, " + one + "}, second: {protocol: redis, " + one + "}",
		"main: {protocol: redis, " + one + ", prefixes: {'s:': east}}, " +
			"east: {protocol: redis, sentinel: ['h:26379'], servers: [{name: mymaster}]}, west: {protocol: redis, sentinel: ['i:26379'], servers: [{name: mymaster}]}",
	} {
		from := "pools: {" + pools + "}"
		to := strings.NewReplacer(one, two, "'s:': east", "'s:': west").Replace(from)
		homes := []string{"main"}
		if strings.Contains(pools, "second") {
			homes = append(homes, "second")
		}
		view, err := Compile(&Plan{Routing: Document{1, from}, Reshard: &Reshard{Other: Document{2, to}, Homes: homes, Phase: PhaseChecking}}, nil)
		if err == nil {
			_, err = view.Resolve(routing.Topology{"east": {{Name: "mymaster", Address: "h:7"}}, "west": {{Name: "mymaster", Address: "i:7"}}})
		}
		if err != nil {
			t.Errorf("%s: %v", to, err)
		}
	}
}
