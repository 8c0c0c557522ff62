// Package rollout previews, applies and rolls back edits of a fleet's routing
// document.
package rollout

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A Draft is a routing document that is not stored yet.
type Draft struct {
	Name string // where it came from, for messages
	Text string
}

// Table validates the draft.
func (d Draft) Table() (*routing.Table, error) {
	table, err := routing.Parse([]byte(d.Text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", d.Name, err)
	}
	return table, nil
}

// A Preview is what storing a draft would do.
type Preview struct {
	// Revision is that of the stored document, or 0 if there is none.
	Revision int64 `json:"revision"`
	// Changed is false if the draft is stored already, and not rejected.
	Changed bool `json:"changed"`
	// Diff is from the document in force, or the one that keys are moving to.
	Diff     string   `json:"diff"`
	Moves    []Move   `json:"moves"`
	Warnings []string `json:"warnings"`
	// Notes hold for any edit of this kind.
	Notes []string `json:"notes,omitempty"`
	// Unchecked has a cause for each destination whose room CheckRoom could not tell.
	Unchecked []string `json:"unchecked,omitempty"`

	from, to    *routing.Table
	transfers   []transfer
	readdressed bool
}

// A Move is a set of keys of which some change servers.
type Move struct {
	Pool string `json:"pool"`
	// Prefix, FromPool and ToPool are set for keys that pass to another pool.
	Prefix   string `json:"prefix,omitempty"`
	FromPool string `json:"from_pool,omitempty"`
	ToPool   string `json:"to_pool,omitempty"`

	// Share is the part of the keys that get a new server, and Copies how many
	// copies that takes for each key of the pool.
	Share  float64 `json:"share"`
	Copies float64 `json:"copies"`
	// Each key is on so many servers, and the servers' shares add up to that.
	FactorBefore int `json:"factor_before"`
	FactorAfter  int `json:"factor_after"`
	// Carried is false if those keys start cold.
	Carried bool          `json:"carried"`
	Servers []ServerShare `json:"servers"`
}

// A ServerShare is one server's part of a Move's keys.
type ServerShare struct {
	Pool   string  `json:"pool"`
	Server string  `json:"server"`
	Zone   string  `json:"zone,omitempty"`
	Before float64 `json:"before"`
	After  float64 `json:"after"`
}

// Compare previews a draft against a fleet. It fails if the draft is invalid or
// the fleet would reject it on sight.
func Compare(survey fleet.Survey, draft Draft) (Preview, error) {
	base := baseOf(survey)
	draft.Text = routing.WithDiscovered(draft.Text, survey.Discovered)
	in := &leader.Input{Plan: survey.Plan, InForce: leader.Parse(base), Members: survey.Members}
	in.Newest = leader.Parse(plan.Document{Revision: survey.Document.Revision + 1, Text: draft.Text}, in.InForce)
	if in.Newest.Err != nil {
		return Preview{}, fmt.Errorf("%s: %w", draft.Name, in.Newest.Err)
	}
	change, err := leader.Preview(in)
	if err != nil {
		return Preview{}, fmt.Errorf("%s: the fleet would reject it: %w", draft.Name, err)
	}
	p := Preview{
		Revision: survey.Document.Revision,
		Changed:  draft.Text != survey.Document.Text || rejection(survey, survey.Document) != nil,
		Diff:     textDiff(fmt.Sprint("revision ", base.Revision), base.Text, draft.Name, draft.Text),
		Moves:    []Move{}, Warnings: []string{},
	}
	p.warnOfFleet(survey, base)
	if why := cmp.Or(admin.DescribeUpgradeWait(survey, in.Newest.Document), admin.DescribeReplicaWait(survey, in.Newest.Document)); why != "" && p.Changed {
		p.warn("this edit waits: %s", why)
	}
	from, to := in.InForce.Table, in.Newest.Table
	for _, pool := range to.DiscoveryPools() {
		if pool.Undiscovered() {
			p.Notes = append(p.Notes, fmt.Sprintf("pool %q gets its servers when the leader asks DNS, so what moves there is not known yet", pool.Name))
		}
	}
	if p.from, p.to = from, to; from == nil {
		return p, nil
	}
	if len(survey.Members) == 0 {
		if _, err := diff.Propose(from, to, from.Names()); err != nil {
			p.warn("a fleet with listeners on every pool would reject this: %v", err)
		}
	}
	for _, flow := range diff.Flows(from, to) {
		if flow.From.Undiscovered() || flow.To.Undiscovered() {
			continue
		}
		// A fleet moves only the keys that its listeners lead to.
		flow.Carried = flow.Carried && (len(survey.Members) == 0 || change.MovesIn(flow.From))
		p.addMove(flow)
		if note := ZoneNote(flow.To); note != "" && !slices.Contains(p.Notes, note) {
			p.Notes = append(p.Notes, note)
		}
		if flow.Carried {
			p.noteHolds(flow.To)
		}
		// Only the fleet can tell how much of a server's memory has some prefix.
		if flow.Carried && flow.Prefix == "" {
			p.transfers = append(p.transfers, transfer{flow.From, flow.To})
		}
	}
	p.warnOfPools(from, to)
	for _, r := range change.Renamings {
		if from.Pool(r.Pool).Number == 0 {
			p.warn("pool %q: the keys that match %q start cold, since they enter or leave their namespaces", r.Pool, r.Pattern)
		}
	}
	return p, nil
}

// baseOf returns the document that will be in force when an edit's turn comes.
func baseOf(survey fleet.Survey) plan.Document {
	switch p := survey.Plan; {
	case p == nil || !p.Routing.Exists():
		return survey.Document
	case p.Reshard != nil && p.Reshard.Coming():
		return p.Reshard.Other
	default:
		return p.Routing
	}
}

// CompareFiles previews the step from one document to another, as a fleet would take it.
func CompareFiles(old, draft Draft) (Preview, error) {
	found, err := routing.DiscoveredIn(old.Text)
	if err != nil {
		return Preview{}, fmt.Errorf("%s: %w", old.Name, err)
	}
	p, err := Compare(fleet.Survey{Document: plan.Document{Revision: 1, Text: old.Text}, Discovered: found}, draft)
	p.Revision, p.Diff = 0, textDiff(old.Name, old.Text, draft.Name, draft.Text)
	return p, err
}

// textDiff ignores how an editor ends lines and marks the encoding.
func textDiff(oldName, oldText, newName, newText string) string {
	plain := strings.NewReplacer("\r\n", "\n", "\uFEFF", "")
	return udiff.Unified(oldName, newName, plain.Replace(oldText), plain.Replace(newText))
}

// rejection returns nil unless the fleet has rejected the document.
func rejection(survey fleet.Survey, document plan.Document) *plan.Rejection {
	if p := survey.Plan; p != nil && p.Rejection != nil && document.Exists() && p.Handled(document) {
		return p.Rejection
	}
	return nil
}

func (p *Preview) warn(format string, args ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, args...))
}

func (p *Preview) warnOfFleet(survey fleet.Survey, base plan.Document) {
	switch stored, rejected := survey.Document, rejection(survey, survey.Document); {
	case rejected != nil:
		p.warn("the stored document, revision %d, was rejected: %s", stored.Revision, rejected.Cause)
	case stored.Exists() && stored != base && p.Changed:
		p.warn("the stored document, revision %d, is not in force yet, and this edit replaces it", stored.Revision)
	}
	if survey.Plan != nil && survey.Plan.Reshard != nil && p.Changed {
		p.warn("keys are still moving for revision %d, and this edit waits for them", survey.Plan.Reshard.To)
	}
}

func (p *Preview) warnOfPools(from, to *routing.Table) {
	for _, was := range from.DeclaredPools() {
		if pool := to.Pool(was.Name); pool != nil && pool.Databases < was.Databases {
			p.warn("pool %q loses its databases from %d up: their clients get errors, and their keys stay on the servers", was.Name, pool.Databases)
		}
		switch pool := to.Pool(was.Name); {
		case pool == nil:
			p.warn("pool %q is removed", was.Name)
		case pool.Protocol != was.Protocol:
			p.warn("pool %q changes to %s, and starts cold", was.Name, pool.Protocol)
		case was.Undiscovered() || pool.Undiscovered():
		case !slices.Equal(was.Cluster, pool.Cluster):
			p.warn("pool %q: Redis Cluster decides where its keys live, and the proxy moves none; "+
				"they are found only if the old and new addresses lead to the same data", was.Name)
		case !slices.Equal(was.Sentinel, pool.Sentinel):
			p.warn("pool %q: a name keeps its keys only if the old and new settings lead to the same master", was.Name)
		default:
			p.warnOfAddresses(was, pool)
		}
	}
}

func (p *Preview) warnOfAddresses(was, pool *routing.Pool) {
	names, fate := diff.Readdressed(was, pool), "its keys start cold"
	if len(names) > 0 && pool.Reshard.Mode != routing.ReshardSwap {
		fate, p.transfers = "the fleet carries its keys over", append(p.transfers, transfer{was, pool})
		p.noteHolds(pool)
	}
	for _, name := range names {
		p.warn("server %q of pool %q has a new address; if that leads to another server, %s", name, was.Name, fate)
		p.readdressed = true
	}
}

func (p *Preview) noteHolds(pool *routing.Pool) {
	const note = "a Redis key over 8 MiB that is written all the time lengthens the hold: writes to it and to its hash tag " +
		"wait while it is copied, and may time out. After 60 s the edit is rejected"
	if pool.Protocol == protocol.Redis && !slices.Contains(p.Notes, note) {
		p.Notes = append(p.Notes, note)
	}
}

func (p *Preview) addMove(flow diff.Flow) {
	move := Move{
		Pool: flow.To.Name, Share: flow.Share, Copies: flow.Copies, FactorBefore: factorOf(flow.From), FactorAfter: factorOf(flow.To),
		Carried: flow.Carried, Servers: []ServerShare{},
	}
	if flow.Prefix != "" {
		move.Pool, move.Prefix, move.FromPool, move.ToPool = flow.Home, flow.Prefix, flow.From.Name, flow.To.Name
	}
	rows := map[plan.ServerName]int{}
	row := func(pool *routing.Pool, i int) *ServerShare {
		name := plan.ServerName{Pool: pool.Name, Server: pool.Servers[i].Name}
		if _, listed := rows[name]; !listed {
			rows[name], move.Servers = len(move.Servers), append(move.Servers, ServerShare{Pool: name.Pool, Server: name.Server})
		}
		move.Servers[rows[name]].Zone = pool.Servers[i].Zone
		return &move.Servers[rows[name]]
	}
	for i, share := range flow.Before {
		row(flow.From, i).Before = share
	}
	for i, share := range flow.After {
		row(flow.To, i).After = share
	}
	p.Moves = append(p.Moves, move)
	if flow.Retagged {
		p.warn("pool %q: the hash tag changes, so keys that have one move too; the shares are for keys without", move.Pool)
	}
}

func (p Preview) String() string {
	var out strings.Builder
	if p.Diff != "" {
		fmt.Fprintln(&out, terminal.Text(p.Diff))
	}
	for _, move := range p.Moves {
		fmt.Fprintln(&out, move)
	}
	switch {
	case !p.Changed && p.Diff == "":
		fmt.Fprintln(&out, "No changes.")
	case len(p.Moves) == 0 && !p.readdressed:
		fmt.Fprintln(&out, "No keys move.")
	}
	for _, warning := range p.Warnings {
		fmt.Fprintln(&out, "Warning:", terminal.Line(warning))
	}
	for _, note := range p.Notes {
		fmt.Fprintln(&out, "Note:", note)
	}
	if len(p.Unchecked) > 0 {
		fmt.Fprintf(&out, "Note: room is unknown for %d of the servers that get keys, so only the fleet will check it (%s)\n",
			len(p.Unchecked), terminal.Line(p.Unchecked[0]))
	}
	return out.String()
}

func (m Move) String() string {
	subject := "Pool " + m.Pool
	if m.Prefix != "" {
		subject += fmt.Sprintf(", prefix %q, from pool %s to pool %s", m.Prefix, m.FromPool, m.ToPool)
	}
	if m.FactorBefore != m.FactorAfter {
		subject += fmt.Sprintf(", from factor %d to %d", m.FactorBefore, m.FactorAfter)
	}
	text := fmt.Sprintf("%s: %s.\n", subject, m.effect())
	if len(m.Servers) == 0 {
		return text
	}
	rows := [][]string{{"  POOL", "SERVER", "ZONE", "BEFORE", "AFTER"}}
	for _, s := range m.Servers {
		rows = append(rows, []string{"  " + s.Pool, s.Server, cmp.Or(s.Zone, "-"), terminal.Percent(s.Before), terminal.Percent(s.After)})
	}
	return text + terminal.Table(terminal.WithoutBlank(rows, "ZONE"))
}

func (m Move) effect() string {
	switch share, replicated := terminal.Percent(m.Share), max(m.FactorBefore, m.FactorAfter) > 1; {
	case !replicated && m.Carried:
		return share + " of keys move; the fleet carries them over"
	case !replicated:
		return share + " of keys move; they start cold"
	case !m.Carried:
		return share + " of keys get a new server; those whose primary is new start cold"
	case m.Copies == 0:
		return "no key gets a new server, so nothing is copied"
	default:
		return fmt.Sprintf("%s of keys get a new server; the fleet makes %.1f copies for every 100 keys", share, 100*m.Copies)
	}
}
