package rollout

import (
	"errors"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const base = `pools:
  main:
    protocol: redis
    placement: slots
    servers:
      - {name: a, address: a:1, slots: 0-8191}
      - {name: b, address: b:1, slots: 8192-16383}
  spare: {protocol: redis, placement: slots, servers: [{name: s, address: s:1, slots: 0-16383}]}
`

func baseFleet() fleet.Survey {
	document := plan.Document{Revision: 7, Text: base}
	return fleet.Survey{
		Document: document, Plan: &plan.Plan{Routing: document}, Leader: "p1",
		Members: []plan.Member{{ID: "p1", Needs: []plan.Need{{Pool: "main", Protocol: "redis"}}}},
	}
}

func edited(edits ...string) Draft {
	return Draft{Name: "new.yaml", Text: strings.NewReplacer(edits...).Replace(base)}
}

func TestPreviewSaysWhatAnEditDoes(t *testing.T) {
	t.Parallel()
	const setting = "placement: slots\n"
	for _, test := range []struct {
		draft Draft
		want  string
	}{
		{edited(), "No changes.\n"},
		{edited("\n", "\r\n"), "No keys move.\n"},
		{edited(setting, setting+"    timeout: 2s # \x1b[2J\n"), "control characters are not allowed"},
		{edited(setting, setting+"    timeout: 2s # \u202e\n"), `+    timeout: 2s # \u202e`},
		{edited("8191", "4095", "8192", "4096"), `Pool main: 25.0% of keys move; the fleet carries them over.
  POOL  SERVER  BEFORE  AFTER
  main  a       50.0%   25.0%
  main  b       50.0%   75.0%
`},
		{edited("8191", "8190", "8192", "8191", setting, setting+"    reshard: swap\n"), "<0.1% of keys move; they start cold."},
		{edited(setting, setting+"    prefixes: {'s:': spare}\n"), `Pool main, prefix "s:", from pool main to pool spare: 100.0% of keys move`},
		{edited(setting, setting+"    hash_tag: '[]'\n"), "the hash tag changes"},
		{edited("b:1", "c:1"), "has a new address; if that leads to another server, the fleet carries its keys over"},
		{edited("b:1", "c:1", setting, setting+"    reshard: swap\n"), "if that leads to another server, its keys start cold"},
		{edited("8191", "4095", "8192", "4096"), "written all the time lengthens the hold"},
		{edited("spare:", "extra:"), `Warning: pool "spare" is removed`},
		{edited("main:", "other:"), `new.yaml: the fleet would reject it: proxy p1: a redis listener needs pool "main"`},
		{edited("servers:\n", "sevrers:\n"), `new.yaml: line 5: pools.main: unknown key "sevrers"`},
	} {
		preview, err := Compare(baseFleet(), test.draft)
		got := preview.String()
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, test.want) {
			t.Errorf("got\n%s\nwant\n%s", got, test.want)
		}
	}
}

// A rejection holds until the next put, so the same text has to be stored again.
func TestRejectedDocumentCountsAsAChange(t *testing.T) {
	t.Parallel()
	survey, draft := baseFleet(), edited("a:1", "z:1")
	survey.Document = plan.Document{Revision: 9, Text: draft.Text}
	survey.Plan.Rejection = &plan.Rejection{Source: survey.Document.Source(), Cause: "strays"}
	preview, err := Compare(survey, draft)
	if err != nil || !preview.Changed || preview.Revision != 9 || !strings.Contains(preview.String(), "revision 9, was rejected: strays") {
		t.Errorf("got %v and %+v", err, preview)
	}
	if err := Pin(survey, 7); !errors.Is(err, etcd.ErrConflict) {
		t.Errorf("pinned to the revision in force, not the stored one: got %v", err)
	}
}

func TestProgressFollowsPhasesAndServers(t *testing.T) {
	t.Parallel()
	survey := baseFleet()
	survey.Plan.Reshard = &plan.Reshard{
		To: 7, Phases: []plan.Phase{plan.PhaseChecking, plan.PhaseHold, plan.PhaseMoving}, Phase: plan.PhaseMoving, Sweep: plan.Assignment{ID: "x"},
	}
	survey.Members[0].Reshard = plan.ReshardReport{Sweep: "x", Servers: 2, ServersDone: 1, Moved: 40}
	if got := progressOf(survey); int(100*got.Done) != 52 || got.String() != "moving: 1/2 servers, 40 keys moved" {
		t.Errorf("got %v at %v", got, got.Done)
	}
	survey.Members[0].Reshard.Scanned, survey.Members[0].Reshard.Expected = 80, 100
	if got := progressOf(survey).Done; int(100*got) != 71 {
		t.Errorf("with most keys scanned: got %v", got)
	}
	survey.Members[0].Reshard.Trouble = "server said \x1b[2J"
	if got := progressOf(survey).String(); got != `moving: server said \x1b[2J` {
		t.Errorf("got %q", got)
	}
}

// A reshard runs to its end whatever is stored meanwhile, so undoing it moves keys.
func TestPreviewStartsWhereAReshardEnds(t *testing.T) {
	t.Parallel()
	survey := baseFleet()
	survey.Document = plan.Document{Revision: 9, Text: edited("8191", "4095", "8192", "4096").Text}
	survey.Plan.Reshard = &plan.Reshard{From: 7, To: 9, Other: survey.Document, Phase: plan.PhaseChecking}
	preview, err := Compare(survey, edited())
	for _, want := range []string{"--- revision 9", "25.0% of keys move", "this edit waits"} {
		if err != nil || !strings.Contains(preview.String(), want) {
			t.Errorf("got %v and\n%s\nwant %s", err, preview, want)
		}
	}
}

func TestPreviewForeseesListenersThatDisagreeOnReshard(t *testing.T) {
	t.Parallel()
	const pools = "pools: {main: {protocol: redis, reshard: swap, servers: [{address: a:1}], prefixes: {'s:': spare}}, spare: {protocol: redis, servers: [{address: b:1}"
	preview, err := CompareFiles(Draft{Text: pools + "]}}"}, Draft{Text: pools + ", {address: c:1}]}}"})
	if err != nil || !strings.Contains(preview.String(), "would reject this: the same keys") {
		t.Errorf("got %v and\n%s", err, preview)
	}
}

func TestProgressKeepsAFinishedSweep(t *testing.T) {
	t.Parallel()
	survey := baseFleet()
	r := &plan.Reshard{
		To: 7, Phases: []plan.Phase{plan.PhaseChecking, plan.PhaseAnnounced, plan.PhaseCopying, plan.PhaseHold, plan.PhasePurging},
		Phase: plan.PhaseCopying, Sweep: plan.Assignment{ID: "x"},
	}
	survey.Plan.Reshard, survey.Members[0].Reshard = r, plan.ReshardReport{Sweep: "x", Servers: 2, ServersDone: 2}
	before := progressOf(survey).Done
	r.Swept, r.Sweep = true, plan.Assignment{}
	if after := progressOf(survey).Done; after < before {
		t.Errorf("fell from %v to %v", before, after)
	}
}
