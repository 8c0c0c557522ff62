package rollout

import (
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
)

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
	subject, fate := "Pool "+m.Pool, "they start cold"
	if m.Prefix != "" {
		subject += fmt.Sprintf(", prefix %q, from pool %s to pool %s", m.Prefix, m.FromPool, m.ToPool)
	}
	if m.Carried {
		fate = "the fleet carries them over"
	}
	text := fmt.Sprintf("%s: %s of keys move; %s.\n", subject, terminal.Percent(m.Share), fate)
	if len(m.Servers) == 0 {
		return text
	}
	rows := [][]string{{"  POOL", "SERVER", "BEFORE", "AFTER"}}
	for _, s := range m.Servers {
		rows = append(rows, []string{"  " + s.Pool, s.Server, terminal.Percent(s.Before), terminal.Percent(s.After)})
	}
	return text + terminal.Table(rows)
}
