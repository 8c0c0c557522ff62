package scenario

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// maxListed is how many hot keys are shown one by one.
const maxListed = 8

// A section is one thing in a plan, such as an outage.
type section struct {
	id string
	// headline is shown with any change, and the fields only if they have changed.
	headline string
	fields   []field
}

type field struct{ name, value string }

// changes describes what is new in a plan. before may be nil.
func changes(before, after *plan.View) (lines []string) {
	old := sections(cmp.Or(before, &plan.View{Plan: &plan.Plan{}}))
	for _, s := range sections(after) {
		var was section
		if i := slices.IndexFunc(old, func(o section) bool { return o.id == s.id }); i >= 0 {
			was = old[i]
			old = slices.Delete(old, i, i+1)
		}
		line := s.headline
		for i, f := range s.fields {
			if was.id == "" && f.value != "" || was.id != "" && f != was.fields[i] {
				line += fmt.Sprintf(", %s=%s", f.name, cmp.Or(f.value, "none"))
			}
		}
		if line != was.headline {
			lines = append(lines, line)
		}
	}
	for _, s := range old {
		subject, _, _ := strings.Cut(s.headline, ":")
		lines = append(lines, subject+": gone")
	}
	return lines
}

func sections(view *plan.View) (all []section) {
	p := view.Plan
	add := func(present bool, id string, fields []field, format string, args ...any) {
		if present {
			all = append(all, section{id, fmt.Sprintf(format, args...), fields})
		}
	}
	var names []string
	if view.Table != nil {
		names = view.Table.Names()
	}
	add(p.Routing.Exists(), "routing", nil, "in force: revision %d, pools %v", p.Routing.Revision, names)
	add(p.Routing.Exists() && !p.Upgraded(), "level", nil, "held back: at level %d, and open to level %d", p.Level, p.MinLevel)
	if r := p.Rejection; r != nil {
		add(true, "rejection", nil, "rejection: revision %d: %s", r.Source.Revision, r.Cause)
	}
	add(p.Receipt.ID != "", "receipt", nil, "order %s: %s", p.Receipt.ID, cmp.Or(p.Receipt.Refusal, "taken up"))
	add(len(p.Homes) > 0, "homes", nil, "homes: %v", p.Homes)
	add(p.Epoch > 0, "epoch", nil, "epoch: %d, witnesses %v", p.Epoch, p.Witnesses)
	if r := p.Reshard; r != nil {
		add(true, "reshard", fieldsOf(*r, "Phase", "Other", "Homes", "Since", "FrozenSince"), "reshard: %s", r.Phase)
		var skipped []routing.ServerID
		for _, node := range view.Change.Nodes {
			if node.Source && r.SkipsSource(node) {
				skipped = append(skipped, node.ID)
			}
		}
		add(len(skipped) > 0, "skipped", nil, "skipped sources: %v", slices.Sorted(slices.Values(skipped)))
	}
	placeholders := "expiring since this barrier"
	if p.Stability.Changed {
		placeholders = fmt.Sprintf("the members have changed, to digest %.4s", p.Stability.Fleet)
	}
	add(p.Stability.Changed || !p.Stability.Since.IsZero(), "stability", nil, "placeholders: %s", placeholders)
	add(len(p.Leftovers) > 0, "leftovers", nil, "leftovers: %v", p.Leftovers)
	for _, o := range p.Outages {
		add(true, "outage "+o.ID, fieldsOf(o, "Pool", "Server", "State", "Since"), "outage of %s/%s: %s", o.Pool, o.Server, o.State)
	}
	var processes []string
	for _, pool := range view.Table.ReplicatedPools() {
		for i, state := range p.Replication.Service(pool).States {
			name := pool.Name + "/" + pool.Servers[i].Name
			add(state != plan.InService, "absence "+name, nil, "absence of %s: %s", name, state)
			if process := p.Replication.Processes[pool.ServerID(i)]; process != 0 {
				processes = append(processes, fmt.Sprintf("%s=%d", name, process))
			}
		}
	}
	add(len(processes) > 0, "processes", nil, "processes: %v", processes)
	add(len(p.Replication.Unsynced) > 0, "unsynced", nil, "unsynced: %v", p.Replication.Unsynced)
	add(p.Replication.Monitor != "", "monitor", nil, "monitor: %s", p.Replication.Monitor)
	add(p.Replication.Sweep != "", "replica sweep", nil, "replica sweep: %s", p.Replication.Sweep)
	add(!reflect.ValueOf(p.Counters).IsZero(), "counters", fieldsOf(p.Counters), "counters")
	add(len(p.HotKeys) > maxListed, "hot keys", nil, "hot keys: %d", len(p.HotKeys))
	for _, key := range p.HotKeys {
		var copies []string
		for _, c := range key.Copies {
			copies = append(copies, fmt.Sprintf("%s on %s %s", c.Promotion, c.Server, c.State))
		}
		add(len(p.HotKeys) <= maxListed, "key "+string(key.Key), fieldsOf(key, "Pool", "Key", "Copies", "Load"), "hot key %.20s: copies [%s]", key.Key, strings.Join(copies, ", "))
	}
	return all
}

// fieldsOf shows a zero field as "", and so covers those that the plan gains later.
func fieldsOf[Record any](record Record, skip ...string) (fields []field) {
	for f, value := range reflect.ValueOf(record).Fields() {
		if slices.Contains(skip, f.Name) {
			continue
		}
		text := fmt.Sprint(value)
		switch v := value.Interface().(type) {
		case [][]byte:
			text = fmt.Sprint(len(v))
		case plan.Assignment:
			text = v.ID + " by " + v.Member
		case *plan.Diversion:
			if v != nil {
				text = fmt.Sprintf("{%s %v}", strings.TrimSpace(v.Pool+" "+v.Generation), v.Skip)
			}
		}
		if value.IsZero() || value.Kind() == reflect.Slice && value.Len() == 0 {
			text = ""
		}
		fields = append(fields, field{f.Name, text})
	}
	return fields
}
