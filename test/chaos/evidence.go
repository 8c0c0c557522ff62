package chaos

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Evidence is what is known of a run besides its history. Excuses rest on it.
type evidence struct {
	protocol       protocol.Name
	servesDetached bool
	rounds         []round
	plans          []published
	copyHits       int

	// A rejection lasts into the rounds after its edit, if they have none.
	edits, rejectedEdits, rejectedRounds int

	// Of servers:
	emptied  []event
	troubles []event // a fault on it or its link, or a request that it did not answer
	// Of proxies:
	uncleared []event // it counted a copy that it could not clear
	uncounted []event // it ended, and took its last counts with it
	detached  []event
}

// An event happened to a server or a proxy at some time between from and to.
type event struct {
	subject  string
	from, to time.Duration
}

func (e event) overlaps(from, to time.Duration) bool { return e.from <= to && from <= e.to }

// A round runs from one settled fleet to the next.
type round struct{ start, settled, refilled time.Duration }

type published struct {
	*plan.View
	at time.Duration
}

func (e *evidence) endRound(settled, refilled time.Duration) {
	r := round{settled: settled, refilled: refilled}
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

var unanswered = regexp.MustCompile(`^cacheproxy_server_errors_total\{.*reason="(?:timeout|disconnected|unavailable)".*server="(\w+)"`)

// compare takes two successive scrapes of a proxy.
func (e *evidence) compare(before, after map[string]float64, between event) {
	const started, detached, ofPool = "process_start_time_seconds", "cacheproxy_detached", `{pool="` + poolName + `"}`
	if before != nil && before[started] != after[started] {
		e.uncounted = append(e.uncounted, between)
		before = nil
	} else if before[detached]+after[detached] > 0 || between.to-between.from > leaseTTL/2 {
		e.detached = append(e.detached, between)
	}
	rise := func(series string) int { return int(max(after[series]-before[series], 0)) }
	e.copyHits += rise("cacheproxy_hotkey_copy_hits_total" + ofPool)
	if rise("cacheproxy_hotkey_invalidation_failures_total"+ofPool) > 0 {
		e.uncleared = append(e.uncleared, between)
	}
	for series := range after {
		if rise(series) == 0 {
			continue
		}
		if match := unanswered.FindStringSubmatch(series); match != nil {
			e.troubles = append(e.troubles, event{match[1], between.from, between.to})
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

// owners returns the servers that some of the plans give a key to, or move it between.
func owners(plans []published, key string) (servers []string) {
	for _, p := range plans {
		pool := p.Table.Pool(poolName)
		servers = append(servers, pool.Servers[pool.Place([]byte(key))].Name)
		if p.Change != nil {
			if from, to, moves := p.Change.Path(poolName, []byte(key)); moves {
				servers = append(servers, from.Pool.Servers[from.Server].Name, to.Pool.Servers[to.Server].Name)
			}
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(servers)))
}

// removals lists when a plan had a server out of service or abandoned.
func removals(plans []published) (events []event) {
	for _, p := range plans {
		for _, outage := range p.Plan.Outages {
			events = append(events, event{outage.Server, p.at, p.at})
		}
		if p.Change == nil {
			continue
		}
		for _, server := range p.Change.Old.Pool(poolName).Servers {
			if p.Plan.Reshard.Skips(server.Address) {
				events = append(events, event{server.Name, p.at, p.at})
			}
		}
	}
	return events
}

const switches = "changes of table"

func (e *evidence) counts() map[string]int {
	counts := map[string]int{
		"plans": len(e.plans), "reads answered by a copy": e.copyHits, switches: 0,
		"edits rejected": e.rejectedEdits, "rounds that ended with the routing rejected": e.rejectedRounds,
	}
	outages := map[string]bool{}
	for i, p := range e.plans {
		if i > 0 && p.Plan.Routing.Text != e.plans[i-1].Plan.Routing.Text {
			counts[switches]++
		}
		for _, outage := range p.Plan.Outages {
			outages[outage.ID] = true
		}
	}
	counts["servers taken out of service"] = len(outages)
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

// plansAround describes the plans before a violation.
func (e *evidence) plansAround(at time.Duration) string {
	var text strings.Builder
	for _, p := range e.plansIn(at-longestFault, at) {
		fmt.Fprintf(&text, "    %v plan %d, revision %d", p.at.Round(time.Millisecond), p.Plan.Generation.Number, p.Plan.Routing.Revision)
		if r := p.Plan.Reshard; r != nil {
			fmt.Fprintf(&text, "; %s to %d", r.Phase, r.To)
		}
		for _, outage := range p.Plan.Outages {
			fmt.Fprintf(&text, "; %s %s", outage.Server, outage.State)
		}
		for _, key := range p.Plan.HotKeys {
			fmt.Fprintf(&text, "; %s copied to %v", key.Key, key.ActiveServers())
		}
		text.WriteString("\n")
	}
	return text.String()
}
