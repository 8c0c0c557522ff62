package scenario

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func (f *fleet) do(c *command) {
	switch c.data.Cmd {
	case "apply":
		f.apply(c, c.data.Input+"\n")
	case "edit":
		var pairs []string
		for line := range strings.Lines(c.data.Input) {
			old, replacement, _ := strings.Cut(line, "=>")
			if pairs = append(pairs, strings.TrimSpace(old), strings.TrimSpace(replacement)); !strings.Contains(f.text, strings.TrimSpace(old)) {
				c.data.Fatalf(c, "the document has no %q", old)
			}
		}
		f.apply(c, strings.NewReplacer(pairs...).Replace(f.text))
	case "order":
		server := c.server("server")
		f.Order = &plan.Order{ID: f.Nonce, Kind: plan.OrderKind(c.text("kind")), Pool: server.Pool, Server: server.Server}
	case "wait":
		f.Now = f.Now.Add(c.duration("for"))
	case "join":
		f.join(c)
	case "stamps":
		f.Findings = &leader.Findings{Fleet: "fleet", Stamped: map[routing.Location]bool{}, Inspection: &plan.Inspection{}}
		for _, place := range f.Newest.Table.Places() {
			f.Findings.Stamped[place.Location()] = true
		}
	case "fence":
		if claims, raise := f.Fence(); raise {
			f.Vanished = slices.DeleteFunc(f.Vanished, func(entry plan.RosterEntry) bool { return slices.ContainsFunc(claims, entry.Equal) })
		}
	case "reconnect":
		f.Reconnection = leader.Reconnection{GraceEnds: f.Now.Add(c.duration("grace")), Roster: c.list("roster")}
	case "overwrite":
		stored := must(plan.Decode[plan.Plan]([]byte(plan.Encode(f.Plan))))
		must(0, json.Unmarshal([]byte(strings.ReplaceAll(c.data.Input, "$DIGEST", stored.Routing.Source().Digest)), stored))
		c.printf("plan %d, overwritten", stored.Generation.Number)
		f.publish(c, stored)
	default:
		for _, m := range slices.Clone(f.Members) {
			if c.flag(strings.TrimSpace(m.ID)) {
				f.act(c, slices.IndexFunc(f.Members, func(other plan.Member) bool { return other.ID == m.ID }))
			}
		}
	}
}

func (f *fleet) apply(c *command, text string) {
	f.text = text
	if keys := make([]string, c.number("pin")); len(keys) > 0 { // for the last pool
		for i := range keys {
			keys[i] = fmt.Sprintf("k%0599d", i)
		}
		text += "    hot_keys: {mode: detect, pinned: [" + strings.Join(keys, ",") + "]}\n"
	}
	text += "# " + strings.Repeat(`"`, c.number("pad")<<9) // each takes two bytes in a plan
	f.Newest = leader.Parse(plan.Document{Revision: cmp.Or(int64(c.number("revision")), f.Newest.Revision+1), Text: text})
	if c.flag("preview") {
		_, err := leader.Preview(&f.Input)
		c.printf("preview: %v", err)
	}
}

func (f *fleet) join(c *command) {
	m := plan.Member{Level: plan.Level}
	if c.flag("level") {
		m.Level = c.number("level")
	}
	if c.flag("faulty") {
		m.Fault = "cannot follow the plan"
	}
	for _, pool := range c.list("listen") {
		name, speaks, _ := strings.Cut(pool, "/")
		m.Needs = append(m.Needs, plan.Need{Pool: name, Protocol: cmp.Or(protocol.Name(speaks), protocol.Redis)})
	}
	stalled, padding := c.flag("stalled"), strings.Repeat(" ", c.number("pad")<<10)
	for _, name := range c.unread {
		m.ID = name.Key + padding
		if f.Members = append(f.Members, m); stalled {
			f.stalled = append(f.stalled, m.ID)
		}
	}
	c.unread = nil
}

// act has one member do a command.
func (f *fleet) act(c *command, index int) {
	switch m := &f.Members[index]; c.data.Cmd {
	case "vanish":
		f.Vanished = append(f.Vanished, plan.RosterEntry{ID: m.ID, Claim: f.Plan.Claim})
		fallthrough
	case "leave":
		f.Members = slices.Delete(f.Members, index, index+1)
	case "upgrade":
		m.Level = c.number("level")
	case "stall":
		f.stalled = append(f.stalled, m.ID)
	case "resume":
		f.stalled = plan.Without(f.stalled, m.ID)
	case "drain":
		m.Drained = f.Plan.Generation
	default:
		f.report(c, &m.FeatureReports)
	}
}

func (f *fleet) report(c *command, m *plan.FeatureReports) {
	switch r := f.Plan.Reshard; c.data.Cmd {
	case "report-down":
		m.Failover.Down = []plan.ServerName{c.server("server")}
	case "report-outage":
		m.Failover = plan.FailoverReport{}
		for _, o := range f.Plan.Outages {
			report := plan.OutageReport{
				ID: o.ID, Reachable: c.flag("reachable"), Writing: c.flag("writing"), Overflowed: c.flag("overflowed"),
				Cleaned: c.textOr("cleaned", o.Round), Trouble: c.text("trouble"),
			}
			if c.flag("handoff") {
				report.Handoff = make([]byte, c.number("handoff")<<10)
			}
			m.Failover.Outages = append(m.Failover.Outages, report)
		}
	case "report-load":
		load := plan.Load{Reads: float64(c.number("reads")), Writes: float64(c.number("writes"))}
		m.Reports = []plan.Report{{Pool: "main", Total: load.Plus(plan.Load{Reads: 10_000}), Keys: []plan.KeyLoad{{Key: []byte(c.text("key")), Load: load}}}}
	case "report-copies":
		m.Copies = plan.CopyReport{Stuck: c.list("stuck")}
		if place, found := c.server("unreachable").In(f.InForce.Table); found {
			m.Copies.Unreachable = []routing.ServerID{place.ID()}
		}
		if c.flag("applied") {
			m.Copies.Applied = f.Plan.Generation
		}
	case "report-sweep":
		m.Reshard = plan.ReshardReport{
			Sweep: cmp.Or(c.text("id"), r.Sweep.ID), Done: c.flag("done"), FinishedHold: c.textOr("hold", r.HoldID),
			Dead: c.list("dead"), Revived: c.list("revived"), Refusal: c.text("refusal"),
		}
		if c.flag("freeze") {
			m.Reshard.ToFreeze = []plan.TagDigest{plan.TagDigest(c.number("freeze"))}
		}
	case "report-poll":
		m.Reshard = plan.ReshardReport{Poll: r.Poll.ID, Reached: c.list("reached")}
	case "report-replicas":
		m.Replicas = plan.ReplicaReport{Down: f.stores(c, "down"), Reached: f.stores(c, "reached"), Ended: map[routing.ServerID]plan.Process{}}
		for _, id := range f.stores(c, "restarted") {
			m.Replicas.Ended[id] = f.Plan.Replication.Processes[id]
		}
		m.Replicas.Running = f.processes(c, "running")
	case "report-refill":
		m.Replicas.Refill = plan.RefillReport{Sweep: cmp.Or(c.text("id"), f.Plan.Replication.Sweep), Done: true, Cleaned: f.processes(c, "cleaned")}
	case "report-fold":
		m.Folding = plan.FoldReport{Sweep: cmp.Or(c.text("id"), f.Plan.Counters.Sweep), Done: c.flag("done")}
	case "report-fill":
		m.FillFailure = plan.FillFailure{Cause: c.text("failure"), Final: c.flag("final")}
	default:
		c.data.Fatalf(c, "unknown command")
	}
}

// stores returns the servers of the pool main that an argument names.
func (f *fleet) stores(c *command, key string) (ids []routing.ServerID) {
	for _, name := range c.list(key) {
		place, found := plan.ServerName{Pool: "main", Server: name}.In(f.InForce.Table)
		if !found {
			place, found = plan.ServerName{Pool: "main", Server: name}.In(f.Newest.Table)
		}
		if !found {
			c.data.Fatalf(c, "unknown server %q", name)
		}
		ids = append(ids, place.ID())
	}
	return ids
}

// processes gives each of those a process, numbered as the published plan is.
func (f *fleet) processes(c *command, key string) map[routing.ServerID]plan.Process {
	processes := map[routing.ServerID]plan.Process{}
	for _, id := range f.stores(c, key) {
		processes[id] = plan.Process(f.Plan.Generation.Number)
	}
	return processes
}

// A command is one of a script. An argument that it lacks reads as zero.
type command struct {
	*testing.T
	data   *datadriven.TestData
	unread []datadriven.CmdArg
	out    strings.Builder
}

func (c *command) printf(format string, args ...any) { fmt.Fprintf(&c.out, format+"\n", args...) }

func (c *command) flag(key string) bool {
	c.unread = slices.DeleteFunc(c.unread, func(arg datadriven.CmdArg) bool { return arg.Key == key })
	return c.data.HasArg(key)
}

func (c *command) list(key string) []string {
	c.flag(key)
	arg, _ := c.data.Arg(key)
	return arg.Vals
}

func (c *command) text(key string) string { return strings.Join(c.list(key), ", ") }

// textOr has a default for an argument that is given with no value.
func (c *command) textOr(key, bare string) string {
	if !c.flag(key) {
		return ""
	}
	return cmp.Or(c.text(key), bare)
}

func (c *command) number(key string) int { return must(strconv.Atoi(cmp.Or(c.text(key), "0"))) }

func (c *command) duration(key string) time.Duration { return must(time.ParseDuration(c.text(key))) }

func (c *command) server(key string) plan.ServerName {
	pool, server, _ := strings.Cut(c.text(key), "/")
	return plan.ServerName{Pool: pool, Server: server}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
