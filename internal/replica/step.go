package replica

import (
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// maxHold is how long a server's return keeps writes waiting for a slow proxy.
const maxHold = 500 * time.Millisecond

// A step is one look at the replicated pools. It takes a server through
//
//	in service ─▶ leaving ─▶ out ─▶ cleaning ─▶ refilling ─▶ refilled ⇄ joining ─▶ in service
//
// and from any later state back to leaving.
type step struct {
	*feature.Draft
	*plan.Replication // the next plan's
	votes
	table *routing.Table // the next plan's
	pools []*routing.Pool
	// coming has those of the table that a reshard is to put in force.
	coming []*routing.Pool
	// drained is set if the barrier has passed, and the step has changed nothing that
	// a sweep would have to wait for.
	drained bool
}

func newStep(d *feature.Draft, table *routing.Table) *step {
	r := &d.Next.Replication
	r.Absences, r.Processes = slices.Clone(r.Absences), maps.Clone(r.Processes)
	return &step{Draft: d, Replication: r, votes: newVotes(d), table: table, pools: table.ReplicatedPools(), coming: comingPools(d), drained: d.BarrierPassed()}
}

func comingPools(d *feature.Draft) []*routing.Pool {
	if r := d.Next.Reshard; r != nil && r.Coming() {
		return d.TableOf(r.Other).ReplicatedPools()
	}
	return nil
}

func advance(d *feature.Draft) bool {
	table, before := d.TableOf(d.Next.Routing), d.Next.Replication
	if len(table.ReplicatedPools())+len(comingPools(d)) == 0 {
		d.Next.Replication = plan.Replication{}
		return !reflect.ValueOf(before).IsZero()
	}
	s := newStep(d, table)
	s.takeSweepReport()
	if d.Next.Routing != d.Plan.Routing {
		s.followEdit()
	}
	s.forgetUnlisted()
	for _, pool := range s.pools {
		s.advanceAbsences(pool)
		s.eject(pool)
	}
	s.noteProcesses()
	s.assignSweep()
	if len(s.Absences) == 0 {
		s.Absences = nil
	}
	if len(s.Processes) == 0 {
		s.Processes = nil
	}
	if len(s.Unsynced) == 0 {
		s.Unsynced = nil
	}
	return !reflect.DeepEqual(before, d.Next.Replication)
}

// resume trusts no server that was absent: its return may have been cut short anywhere.
func resume(d *feature.Draft) {
	s := newStep(d, d.TableOf(d.Next.Routing))
	s.followEdit()
	for _, absence := range slices.Clone(s.Absences) {
		s.enter(absence.Store, plan.Leaving)
	}
}

func awaitsReturn(d *feature.Draft, change *diff.Change) bool {
	return WhyWait(&d.Next.Replication, change) != ""
}

// followEdit lists the pools whose keys have got servers that no move has filled.
func (s *step) followEdit() {
	s.stopSweep()
	var moved, change *diff.Change
	if s.Table != nil {
		change, _ = diff.Tables(s.Table, s.table, s.table.Names()) // without it, every pool counts as changed
	}
	if s.Plan.Reshard != nil {
		moved, _ = diff.Tables(s.Table, s.table, s.Plan.Reshard.Homes)
	}
	var unsynced []string
	for _, pool := range s.pools {
		unchanged := change != nil && s.Table.Pool(pool.Name) != nil && !change.Affects(pool.Name)
		if slices.Contains(s.Unsynced, pool.Name) || !unchanged && (moved == nil || !moved.MovesIn(pool)) {
			unsynced = append(unsynced, pool.Name)
		}
	}
	s.Unsynced = unsynced
}

// forgetUnlisted drops the servers that no replicated pool lists.
func (s *step) forgetUnlisted() {
	listed, coming := serversOf(s.pools), serversOf(s.coming)
	s.Absences = slices.DeleteFunc(s.Absences, func(a plan.Absence) bool { return !listed[a.Store] })
	maps.DeleteFunc(s.Processes, func(id routing.ServerID, _ plan.Process) bool { return !listed[id] && !coming[id] })
}

func serversOf(pools []*routing.Pool) map[routing.ServerID]bool {
	ids := map[routing.ServerID]bool{}
	for _, pool := range pools {
		for i := range pool.Servers {
			ids[pool.ServerID(i)] = true
		}
	}
	return ids
}

// enter puts a server in a state.
func (s *step) enter(id routing.ServerID, state plan.ReplicaState) {
	absence := s.Absence(id)
	if absence == nil {
		s.Absences = append(s.Absences, plan.Absence{Store: id, Since: s.Now.UTC()})
		absence = &s.Absences[len(s.Absences)-1]
	}
	absence.State, absence.Changed = state, s.Now.UTC()
	entered, isIt := *absence, func(a plan.Absence) bool { return a.Store == id }
	switch state {
	case plan.InService:
		s.Absences = slices.DeleteFunc(s.Absences, isIt)
	case plan.Refilling: // last, so that it displaces no primary
		s.Absences = append(slices.DeleteFunc(s.Absences, isIt), entered)
	case plan.Leaving:
		delete(s.Processes, id)
	}
	s.stopSweep()
}

// advanceAbsences takes the steps that need no sweep.
func (s *step) advanceAbsences(pool *routing.Pool) {
	barrier := s.BarrierPassed()
	for i := range pool.Servers {
		id := pool.ServerID(i)
		absence := s.Plan.Replication.Absence(id)
		switch {
		case absence == nil:
		case absence.State == plan.Joining && !barrier && timeLeft(*absence, s.Now) <= 0:
			s.enter(id, plan.Refilled)
		case !barrier:
		case absence.State == plan.Leaving:
			s.enter(id, plan.Out)
		case absence.State == plan.Joining:
			s.enter(id, plan.InService)
		case skipped(s.Next, id):
		case absence.State == plan.Out && s.mayReturn(pool, id):
			s.enter(id, plan.Cleaning)
		case absence.State == plan.Refilled:
			s.enter(id, plan.Joining)
		}
	}
}

// skipped reports whether a reshard does without the server, which so misses keys until that is over.
func skipped(p *plan.Plan, id routing.ServerID) bool {
	return p.Reshard != nil && slices.Contains(p.Reshard.Out, id)
}

// eject needs no barrier, as leaving only holds requests back.
func (s *step) eject(pool *routing.Pool) {
	service := s.Service(pool)
	for i := range pool.Servers {
		id := pool.ServerID(i)
		switch restarted := s.restarted(id, s.Processes[id]); {
		case !service.States[i].Written():
		case restarted && s.HasPeer: // it holds nothing stale, and the others would go on using it
			delete(s.Processes, id)
		case !s.Shared && s.HasRoom(feature.High) && (restarted || s.shouldLeave(service, i)):
			s.enter(id, plan.Leaving)
			service.States[i] = plan.Leaving
		}
	}
}

// noteProcesses lets writes and copies begin: see plan.Replication.Unprobed.
func (s *step) noteProcesses() {
	if !s.HasRoom(feature.High) {
		return
	}
	listed := serversOf(s.pools)
	for id, process := range s.reportOf(s.Monitor).Running {
		if listed[id] && s.Unprobed(id) {
			s.noteProcess(id, process)
		}
	}
	if checker := Checker(s.Next); checker != "" {
		coming := serversOf(s.coming)
		for id, process := range s.reportOf(checker).Running {
			// A newcomer has no keys yet, so it may still restart, as to pass the check.
			if coming[id] && (!listed[id] || s.Unprobed(id)) {
				s.noteProcess(id, process)
			}
		}
	}
}

// Checker returns the member that is checking a reshard's servers, or "". It also
// says which process each is, for the pools that are to be replicated.
func Checker(p *plan.Plan) string {
	if r := p.Reshard; r != nil && r.Phase == plan.PhaseChecking {
		return r.Sweep.Member
	}
	return ""
}

func (s *step) noteProcess(id routing.ServerID, process plan.Process) {
	if process != 0 {
		s.Processes = with(s.Processes, id, process)
	}
}

// takeSweepReport comes first. Any other change ends the sweep, so until then the
// plan still says what that was for.
func (s *step) takeSweepReport() {
	report := s.reportOf(s.Monitor).Refill
	if s.Sweep == "" || report.Sweep != s.Sweep || !report.Done {
		return
	}
	work := workOf(s.Plan, s.Table)
	for _, place := range work.clean {
		s.enter(place.ID(), plan.Refilling)
		s.noteProcess(place.ID(), report.Cleaned[place.ID()])
	}
	for _, place := range work.refill {
		s.enter(place.ID(), plan.Refilled)
	}
	for _, pool := range work.sync {
		s.Unsynced = plan.Without(s.Unsynced, pool.Name)
	}
	s.stopSweep()
}

func (s *step) stopSweep() { s.Sweep, s.drained = "", false }

// assignSweep starts one only when every proxy writes as the sweep will expect.
func (s *step) assignSweep() {
	monitor := ""
	if len(s.pools) > 0 {
		monitor = s.chooseMonitor(s.Monitor)
	}
	if monitor != s.Monitor {
		s.Monitor = monitor
		s.stopSweep()
	}
	switch work := workOf(s.Next, s.table); {
	case !work.equal(workOf(s.Plan, s.Table)): // as when a reshard begins
		s.stopSweep()
	case s.drained && s.Sweep == "" && s.Monitor != "" && !s.HoldsWrites() && !work.equal(sweepWork{}):
		s.Sweep = s.Nonce
	}
}

// holdLeft returns what remains of the hold for a server's return.
func holdLeft(p *plan.Plan, now time.Time) time.Duration {
	if i := slices.IndexFunc(p.Replication.Absences, func(a plan.Absence) bool { return a.State == plan.Joining }); i >= 0 {
		return timeLeft(p.Replication.Absences[i], now)
	}
	return 0
}

func timeLeft(a plan.Absence, now time.Time) time.Duration {
	return maxHold - now.Sub(a.Changed).Abs() // an earlier leader's clock may have been ahead
}
