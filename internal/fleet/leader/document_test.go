package leader

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	oneServer  = "servers: [{name: a, address: 'h:1'}]"
	twoListed  = "servers: [{name: a, address: 'h:1'}, {name: b, address: 'h:2'}]"
	mymaster   = "servers: [{name: mymaster}]"
	prefixedTo = "main: {protocol: redis, %s, prefixes: {'s:': %s}}, " +
		"east: {protocol: redis, sentinel: ['h:26379'], " + mymaster + "}, west: {protocol: redis, sentinel: ['i:26379'], " + mymaster + "}"
)

func pools(revision int64, format string, args ...string) Parsed {
	for _, arg := range args {
		format = strings.Replace(format, "%s", arg, 1)
	}
	return Parse(plan.Document{Revision: revision, Text: fmt.Sprintf("pools: {%s}", format)})
}

func TestUnsafeEditIsRejectedButAStoredOneCompiles(t *testing.T) {
	t.Parallel()
	const (
		behindPrefix = "main: {protocol: redis, reshard: swap, servers: [{address: 'h:9'}], prefixes: {'s:': second}}, second: {protocol: redis, %s}"
		twins        = "main: {protocol: redis, reshard: swap, %s}, second: {protocol: redis, %s}"
	)
	for _, test := range []struct {
		from, to Parsed
		want     string
	}{
		{pools(1, behindPrefix, oneServer), pools(2, behindPrefix, twoListed), `moved for listeners of pool "second" and left behind for those of pool "main"`},
		{pools(1, twins, oneServer, oneServer), pools(2, twins, twoListed, twoListed), "left behind"},
		{pools(1, prefixedTo, oneServer, "east"), pools(2, prefixedTo, twoListed, "west"), "set reshard: swap"},
	} {
		in := &Input{Newest: test.from, Members: []plan.Member{member("a", "main"), member("b", "second")}}
		advance(in)
		in.Newest = test.to
		if _, err := Foresee(in); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: foresaw %v", test.to.Text, err)
		}
		if drain(in) != nil || in.Plan.Rejection == nil || !strings.Contains(in.Plan.Rejection.Cause, test.want) {
			t.Errorf("%s: the rejection is %+v", test.to.Text, in.Plan.Rejection)
		}

		stored := &plan.Plan{Routing: test.from.Document, Reshard: &plan.Reshard{Other: test.to.Document, Homes: in.homes(), Phase: plan.PhaseChecking}}
		view, err := plan.Compile(stored, nil)
		if err == nil {
			_, err = view.Resolve(routing.Topology{"east": {{Name: "mymaster", Address: "h:7"}}, "west": {{Name: "mymaster", Address: "i:7"}}})
		}
		if err != nil {
			t.Errorf("%s: an earlier release's plan gave %v", test.to.Text, err)
		}
	}
}

func TestPoolsThatAgreeOnReshardShareKeys(t *testing.T) {
	t.Parallel()
	const document = "main: {protocol: redis, reshard: swap, servers: [{address: 'h:9'}], prefixes: {'s:': second}}, second: {protocol: redis, reshard: %s, %s}"
	for mode, moves := range map[string]bool{"move": true, "swap": false} {
		in := &Input{Newest: pools(1, document, mode, oneServer), Members: []plan.Member{member("a", "main"), member("b", "second")}}
		advance(in)
		in.Newest = pools(2, document, mode, twoListed)
		if began := drain(in) != nil; began != moves || in.Plan.Rejection != nil {
			t.Errorf("%s: got %+v", mode, in.Plan)
		}
	}
}
