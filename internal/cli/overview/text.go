package overview

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
)

func (s Status) String() string {
	sections := []string{s.summary()}
	if len(s.Proxies) > 0 {
		sections = append(sections, s.proxyTable())
	}
	if len(s.Servers) > 0 {
		sections = append(sections, s.serverTable())
	}
	if remarks := s.remarks(); remarks != "" {
		sections = append(sections, remarks)
	}
	return strings.Join(sections, "\n")
}

func (s Status) summary() string {
	state := "not settled"
	if s.Settled {
		state = "settled"
	}
	text := fmt.Sprintf("Routing revision %d, plan %d, %s.\n", s.RoutingRevision, s.Plan, state)
	if s.RoutingRevision == 0 {
		text = "No routing document is in force.\n"
	}
	if s.StoredRevision != s.RoutingRevision && s.StoredRevision != 0 {
		text += fmt.Sprintf("Revision %d is stored and not in force.\n", s.StoredRevision)
	}
	if r := s.Reshard; r != nil {
		text += fmt.Sprintf("Reshard from revision %d to %d: %s, %d/%d servers, %d keys moved.\n",
			r.FromRevision, r.ToRevision, terminal.Line(string(r.Phase)), r.Progress.ServersDone, r.Progress.Servers, r.Progress.Moved)
	}
	if s.Upgrade != nil {
		text += "Upgrade: " + terminal.Line(s.Upgrade.Summary) + "\n"
	}
	return text + s.replicaSummary()
}

func (s Status) proxyTable() string {
	rows := [][]string{{"PROXY", "ADMIN", "ROLE", "PLAN", "STATE", "REQ/S", "ERR/S"}}
	for _, p := range s.Proxies {
		role := "follower"
		if p.Leader {
			role = "leader"
		}
		if p.Outdated {
			p.State += ", earlier release"
		}
		rows = append(rows, append([]string{p.ID, cmp.Or(p.Admin, "-"), role, fmt.Sprint(p.Plan), p.State}, p.Load.cells()...))
	}
	return terminal.Table(rows)
}

func (s Status) serverTable() string {
	totals := map[string]float64{}
	for _, server := range s.Servers {
		if server.Load != nil {
			totals[server.Pool] += server.Load.Requests
		}
	}
	rows := [][]string{{"POOL", "SERVER", "ADDRESS", "ZONE", "STATE", "SHARE", "REQ/S", "ERR/S"}}
	for _, server := range s.Servers {
		share := "-"
		if total := totals[server.Pool]; server.Load != nil && total > 0 {
			share = terminal.Percent(server.Load.Requests / total)
		}
		rows = append(rows, append([]string{server.Pool, server.Name, cmp.Or(server.Address, "-"), cmp.Or(server.Zone, "-"), server.State, share}, server.Load.cells()...))
	}
	return terminal.Table(terminal.WithoutBlank(rows, "ZONE"))
}

func (s Status) remarks() (text string) {
	var unmeasured []Proxy
	for _, p := range s.Proxies {
		if p.LoadError != "" {
			unmeasured = append(unmeasured, p)
		}
	}
	if len(unmeasured) > 0 {
		text = fmt.Sprintf("Load and health leave out %d of %d proxies, such as %s: %s.\n",
			len(unmeasured), len(s.Proxies), unmeasured[0].ID, terminal.Line(unmeasured[0].LoadError))
	}
	for _, problem := range s.Problems {
		text += "Problem: " + terminal.Line(problem) + "\n"
	}
	return terminal.Text(text)
}

func (l *Load) cells() []string {
	if l == nil {
		return []string{"-", "-"}
	}
	return []string{whole(l.Requests), whole(l.Errors)}
}
