package replica

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	// A probe has a connection of its own, so that a busy proxy does not blame a server.
	// If that fails it tries one that requests use, in case the server takes no more.
	probeTimeout, secondTimeout = 400 * time.Millisecond, 200 * time.Millisecond
	// A round that overran those by stall was held up in the proxy.
	stall = 300 * time.Millisecond

	// Rounds are this far apart while a server is failing or absent.
	roundInterval = 200 * time.Millisecond
	// The fleet's monitor probes every server this often, for those that no request would find out.
	patrolInterval = 500 * time.Millisecond

	minFailures, minPasses = 2, 3
	// A server that answers again stays down for so many rounds, while others in service still fail.
	// Were it to count at once, they would be taken out and emptied just as a blip ends.
	recoveryRounds = 5
)

// A monitor turns probes into one proxy's votes.
type monitor struct {
	*agent
	client pool.Client
	// streaks counts each server's passes in a row, or its failures as a negative number.
	streaks   map[routing.ServerID]int
	down      []routing.ServerID
	deferred  bool // the last round kept its news back
	patrolled time.Time
}

type probe struct {
	place   routing.Place
	id      routing.ServerID
	absent  bool
	coming  bool // it is of a reshard's new table, so only its process counts
	passed  bool
	process plan.Process // 0 if it did not say
}

func (m *monitor) run(ctx context.Context) {
	defer m.client.Close()
	for ctx.Err() == nil {
		began, view := time.Now(), m.view.Load()
		probes := m.choose(view)
		var probing sync.WaitGroup
		for i := range probes {
			probing.Go(func() { m.probe(ctx, &probes[i]) })
		}
		if probing.Wait(); ctx.Err() == nil && time.Since(began) < probeTimeout+secondTimeout+stall {
			m.conclude(view, probes)
		} else {
			m.suspectAll(probes)
		}
		switch {
		case len(probes) > 0 || m.lastReport().FillFailed:
			wakeup.Sleep(ctx, roundInterval-time.Since(began))
		case view.Plan.Replication.Monitor == m.ID:
			m.probes.Wait(ctx, patrolInterval-time.Since(m.patrolled))
		default:
			select {
			case <-ctx.Done():
			case <-m.probes:
			}
		}
	}
}

func (m *monitor) suspectAll(probes []probe) {
	for _, p := range probes {
		m.Suspect(p.place.Pool.Name)
	}
}

func (m *monitor) fillFailed() bool {
	at := m.fillFailedAt.Load()
	return at != nil && time.Since(*at) < plan.PlaceholderLife
}

// choose takes all of a pool's servers if any is in doubt. That shows at once whether
// it is the proxy that is cut off.
func (m *monitor) choose(view *plan.View) (probes []probe) {
	r := &view.Plan.Replication
	patrol := r.Monitor == m.ID && time.Since(m.patrolled) >= patrolInterval
	if patrol {
		m.patrolled = time.Now()
	}
	ended := m.lastReport().Ended
	for _, p := range view.Table.ReplicatedPools() {
		_, all := m.suspects.LoadAndDelete(p.Name)
		service, own := r.Service(p), make([]probe, len(p.Servers))
		for i := range own {
			id := p.ServerID(i)
			own[i] = probe{place: routing.Place{Pool: p, Server: i}, id: id, absent: service.Absent(i)}
			unknown := r.Monitor == m.ID && r.Unprobed(id)
			all = all || unknown || service.States[i].Written() && (m.streaks[id] < 0 || ended[id] != 0)
		}
		probes = append(probes, slices.DeleteFunc(own, func(p probe) bool { return !patrol && !all && !p.absent })...)
	}
	if Checker(view.Plan) == m.ID {
		for _, p := range view.Change.New.ReplicatedPools() {
			for i := range p.Servers {
				probes = append(probes, probe{place: routing.Place{Pool: p, Server: i}, id: p.ServerID(i), coming: true})
			}
		}
	}
	return probes
}

func (m *monitor) lastReport() plan.ReplicaReport {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.report
}

func (m *monitor) probe(ctx context.Context, p *probe) {
	target := pool.TargetAt(p.place)
	first, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	p.passed = m.client.UseWithRetry(first, target, func(conn *pool.Conn) error {
		reply, err := store.ReadStats().Do(first, conn)
		if err == nil {
			p.process = store.ParseStats(reply.Value).Process()
		}
		return err
	}) == nil
	// An absent server must answer on both before it is brought back.
	if p.passed == p.absent && !p.coming {
		second, cancel := context.WithTimeout(ctx, secondTimeout)
		defer cancel()
		p.passed = m.Answers(second, target)
	}
}

func (m *monitor) conclude(view *plan.View, probes []probe) {
	r := &view.Plan.Replication
	streaks, undecided := map[routing.ServerID]int{}, false
	var found plan.ReplicaReport
	failing := slices.ContainsFunc(probes, func(p probe) bool { return !p.passed && !p.absent && !p.coming })
	for _, p := range probes {
		if p.coming {
			if p.process != 0 && p.process != r.Processes[p.id] {
				found.Running = with(found.Running, p.id, p.process)
			}
			continue
		}
		streak := min(m.streaks[p.id], 0) - 1
		if p.passed {
			streak = max(m.streaks[p.id], 0) + 1
		}
		switch streaks[p.id] = streak; {
		case streak <= -minFailures, failing && !p.absent && streak <= recoveryRounds && slices.Contains(m.down, p.id):
			found.Down = append(found.Down, p.id)
		case streak < 0:
			undecided = true
		case streak >= minPasses && p.absent:
			found.Reached = append(found.Reached, p.id)
		}
		switch known := r.Processes[p.id]; {
		case p.process == 0 || p.process == known:
		case known != 0:
			found.Ended = with(found.Ended, p.id, known)
		case r.Monitor == m.ID && !p.absent:
			found.Running = with(found.Running, p.id, p.process)
		}
	}
	// Servers that fail together may be found out one round apart, and should be reported together.
	if m.deferred = undecided && !m.deferred && len(found.Down) > len(m.down); !m.deferred {
		m.down = found.Down
	}
	m.streaks = streaks
	m.publish(func(report *plan.ReplicaReport) {
		found.Down, found.FillFailed, found.Refill = m.down, m.fillFailed(), report.Refill
		*report = found
	})
}

func with(processes map[routing.ServerID]plan.Process, id routing.ServerID, process plan.Process) map[routing.ServerID]plan.Process {
	if processes == nil {
		processes = map[routing.ServerID]plan.Process{}
	}
	processes[id] = process
	return processes
}
