package overview

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

func TestStatusNamesWhatWaitsForAnUpgrade(t *testing.T) {
	t.Parallel()
	document := func(revision int64, setting string) plan.Document {
		return plan.Document{Revision: revision, Text: "pools: {main: {protocol: redis, servers: [{address: 'h:1'}], " + setting + "}}"}
	}
	plain, fenced := document(1, "timeout: 1s"), document(2, "stampede: {fence: 1s}")
	mixed := &plan.Plan{Routing: plain}
	upgraded := &plan.Plan{Routing: fenced, Level: plan.Level, MinLevel: plan.Level}
	current, cutOff := plan.Member{ID: "p1", Level: plan.Level}, plan.Member{ID: "p2", Drained: plan.Generation{Number: 1}}
	for _, test := range []struct {
		survey       fleet.Survey
		want, unsaid string
	}{
		{fleet.Survey{Plan: mixed, Document: plain, Members: []plan.Member{current, {ID: "p2"}}},
			"Upgrade: while proxy p2 runs an earlier release, these stay off: moving keys, new routing keys", "Problem"},
		{fleet.Survey{Plan: mixed, Document: fenced, Members: []plan.Member{current, {ID: "p2"}, {ID: "p3"}}},
			"Problem: the stored document waits: proxies p2, p3 run an earlier release, which would not honour: stampede.fence", "cannot join"},
		{fleet.Survey{Plan: mixed, Document: document(2, "timeout: 2s"), Members: []plan.Member{current, {ID: "p2"}}},
			"current, earlier release", "waits"},
		{fleet.Survey{Plan: upgraded, Document: fenced, Members: []plan.Member{current, {ID: "p2"}}},
			"proxy p2 runs an earlier release, which cannot join a fleet that has: stampede.fence.", "Stop proxy"},
		{fleet.Survey{Plan: upgraded, Document: fenced, Members: []plan.Member{current, cutOff}}, "Stop proxy p2", "stay off"},
		{fleet.Survey{Plan: upgraded, Document: fenced, Members: []plan.Member{current}}, "settled", "Upgrade"},
	} {
		if got := StatusOf(t.Context(), test.survey, 0).String(); !strings.Contains(got, test.want) || strings.Contains(got, test.unsaid) {
			t.Errorf("want %q and no %q in:\n%s", test.want, test.unsaid, got)
		}
	}
}
