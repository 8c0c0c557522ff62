package leader

import (
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func TestAStuckCopyEndsWithoutADrainAndStaysAway(t *testing.T) {
	t.Parallel()
	document := Parse(plan.Document{Revision: 1, Text: `pools: {main: {protocol: redis, placement: slots, hot_keys: {pinned: [k]}, servers: [
		{name: owner, address: "owner:1", slots: 0-16383}, {name: copy, address: "copy:1", slots: ""}]}}`})
	in := &Input{
		InForce: document, Newest: document, Members: []plan.Member{{ID: "writer"}, {ID: "reader"}},
		Plan: &plan.Plan{Generation: plan.Generation{Number: 1}, Routing: document.Document, HotKeys: []plan.HotKey{
			{Pool: "main", Key: []byte("k"), Pinned: true, Copies: []plan.Copy{{Server: "copy", Promotion: "p", State: plan.CopyActive}}},
		}},
	}
	writer, reader := &in.Members[0], &in.Members[1]
	step := func(after string, want ...plan.CopyState) {
		t.Helper()
		if next := Next(in); next != nil {
			in.Plan = next
		}
		var got []plan.CopyState
		for _, c := range in.Plan.HotKeys[0].Copies {
			got = append(got, c.State)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("after %s the copies are %v, want %v", after, got, want)
		}
	}
	writer.Copies = plan.CopyReport{Stuck: []string{"p"}, Unreachable: []routing.ServerID{document.Table.Pools[0].ServerID(1)}}
	step("the report", plan.CopyRetiring)
	writer.Copies.Applied = in.Plan.Generation
	step("one proxy has applied that", plan.CopyRetiring)
	reader.Copies.Applied = in.Plan.Generation
	step("both have")
	writer.Copies.Stuck, writer.Drained, reader.Drained = nil, in.Plan.Generation, in.Plan.Generation
	step("the drain")
	writer.Copies.Unreachable = nil
	step("the server's return", plan.CopyAnnounced)
}
