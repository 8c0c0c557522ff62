package chaos

import (
	"fmt"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/history"
)

// Evidence is what is known of a run besides its history. Excuses rest on it.
type evidence struct {
	rounds   []round
	plans    []published
	copyHits int
	combined int

	// A rejection lasts into the rounds after its edit, if they have none.
	edits, rejectedEdits, rejectedRounds int

	// emptied has the moments at which servers were killed.
	emptied []event
	// faults has each fault and edit, under the name of its kind.
	faults []event
}

// An event happened between two times.
type event struct {
	subject  string
	from, to time.Duration
}

func (e event) overlaps(from, to time.Duration) bool { return e.from <= to && from <= e.to }

// A round runs from one settled fleet to the next. Its faults are over once it has healed.
type round struct{ start, healed, settled time.Duration }

type published struct {
	*plan.View
	at time.Duration
}

func (e *evidence) endRound(healed, settled time.Duration) {
	r := round{healed: healed, settled: settled}
	if len(e.rounds) > 0 {
		r.start = e.rounds[len(e.rounds)-1].settled
	}
	e.rounds = append(e.rounds, r)
}

// countRouting notes how a round left the routing.
func (e *evidence) countRouting(edited, rejected bool) {
	if edited {
		e.edits++
	}
	if rejected {
		e.rejectedRounds++
	}
	if edited && rejected {
		e.rejectedEdits++
	}
}

// compare takes two successive scrapes of a proxy.
func (e *evidence) compare(before, after map[string]float64) {
	const started = "process_start_time_seconds"
	if before[started] != after[started] {
		before = nil
	}
	for series, count := range after {
		if strings.HasPrefix(series, "cacheproxy_hotkey_copy_hits_total") {
			e.copyHits += int(max(count-before[series], 0))
		}
		if strings.HasPrefix(series, "cacheproxy_hotkey_combined_requests_total") {
			e.combined += int(max(count-before[series], 0))
		}
	}
}

// plansIn returns the plans that were the newest at some time from one to another.
func (e *evidence) plansIn(from, to time.Duration) (plans []published) {
	for i, p := range e.plans {
		if p.at <= to && (i == len(e.plans)-1 || e.plans[i+1].at >= from) {
			plans = append(plans, p)
		}
	}
	return plans
}

// owner returns a key's place in the table in force.
func (p published) owner(key string) routing.Place {
	pool := p.Table.Pool(homePool).Route([]byte(key))
	return routing.Place{Pool: pool, Server: pool.Place([]byte(key))}
}

func (p published) hasSwitched() bool { return p.Change != nil && p.Plan.Reshard.Switched() }

const switches, ejections = "changes of table", "servers taken out of service"

func (e *evidence) switchesIn(from, to time.Duration) (count int) {
	for i, p := range e.plans {
		if i > 0 && from <= p.at && p.at <= to && p.Plan.Routing.Text != e.plans[i-1].Plan.Routing.Text {
			count++
		}
	}
	return count
}

// leftBehind counts the faults of a kind during which the others changed their table.
func (e *evidence) leftBehind(kind string) (count int) {
	for _, f := range e.faults {
		if f.subject == kind && e.switchesIn(f.from+briefLease, f.to) > 0 {
			count++
		}
	}
	return count
}

func (e *evidence) faultCounts() map[string]int {
	counts := map[string]int{}
	for _, f := range e.faults {
		counts[f.subject]++
	}
	return counts
}

func (e *evidence) counts() map[string]int {
	counts := map[string]int{
		"plans": len(e.plans), "reads answered by a copy": e.copyHits, "requests combined": e.combined, switches: e.switchesIn(0, history.Never),
		"edits rejected": e.rejectedEdits, "rounds that ended with the routing rejected": e.rejectedRounds,
	}
	for _, kind := range absences {
		counts["times the table changed during: "+kind] = e.leftBehind(kind)
	}
	outages := map[string]bool{}
	for _, p := range e.plans {
		for _, outage := range p.Plan.Outages {
			outages[outage.ID] = true
		}
	}
	left, returned := e.countAbsences()
	if counts[ejections] = len(outages) + left; left > 0 {
		counts[returns] = returned
	}
	return counts
}

// gaps names the mechanisms that the run never reached.
func (e *evidence) gaps() (gaps []string) {
	if e.copyHits == 0 {
		gaps = append(gaps, "no read was answered by a copy")
	}
	if e.counts()[switches] == 0 {
		gaps = append(gaps, "no edit took effect")
	}
	if 2*e.rejectedEdits > e.edits {
		gaps = append(gaps, fmt.Sprintf("%d of %d edits were rejected", e.rejectedEdits, e.edits))
	}
	return gaps
}

// longGaps names what a long run has had the time for, and did not do.
func (e *evidence) longGaps(first layout) (gaps []string) {
	if e.counts()[ejections] == 0 {
		gaps = append(gaps, "no server was taken out of service")
	}
	if e.combined == 0 {
		gaps = append(gaps, "no request was combined")
	}
	happened := e.faultCounts()
	for _, kind := range kindNames(first) {
		if happened[kind] == 0 {
			gaps = append(gaps, "this never happened: "+kind)
		}
	}
	for _, kind := range absences {
		if e.leftBehind(kind) == 0 {
			gaps = append(gaps, "the table never changed during: "+kind)
		}
	}
	return gaps
}

func (e *evidence) describePlans(from, to time.Duration) string {
	var text strings.Builder
	for _, p := range e.plansIn(from, to) {
		fmt.Fprintf(&text, "    %.3fs plan %d, epoch %d, revision %d", p.at.Seconds(), p.Plan.Generation.Number, p.Plan.Epoch, p.Plan.Routing.Revision)
		if r := p.Plan.Reshard; r != nil {
			fmt.Fprintf(&text, "; %s to %d", r.Phase, r.To)
			for _, address := range r.Abandoned {
				fmt.Fprintf(&text, " without %s", serverAt(address))
			}
		}
		for _, outage := range p.Plan.Outages {
			fmt.Fprintf(&text, "; %s %s", outage.Server, outage.State)
		}
		for _, pool := range p.Table.ReplicatedPools() {
			fmt.Fprintf(&text, "; factor %d", pool.Replication.Factor)
			for i, state := range p.Plan.Replication.Service(pool).States {
				if state != plan.InService {
					fmt.Fprintf(&text, ", %s %s", serverAt(pool.Servers[i].Address), state)
				}
			}
		}
		for _, key := range p.Plan.HotKeys {
			fmt.Fprintf(&text, "; %s copied to %v", key.Key, key.ActiveServers())
		}
		text.WriteString("\n")
	}
	return text.String()
}
