package chaos

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	shortestRound = 3 * time.Second
	latestFault   = 2 * time.Second
	// Most faults last up to usualFault, so some stay under a timeout and some outlast a breaker.
	usualFault = 5 * time.Second
	// The rest outlast a lease and a fence, and many of them a move as well.
	longFault, longestFault = 8 * time.Second, 22 * time.Second
	// briefLease lets usualFault outlast both.
	briefLease = 2 * time.Second
)

// These faults are always long and come with an edit, so that the others move on.
const (
	cutFromEtcd   = "cut a proxy off from etcd, past its lease"
	pausedTooLong = "pause a proxy past its lease"
	cutFromServer = "cut one proxy off from one server, for long"
)

var absences = []string{cutFromEtcd, pausedTooLong, cutFromServer}

// cutOffServer is always long too, and the edit comes once the server is out of service.
const cutOffServer = "cut a server off, for long"

// A fault is one disturbance. One that is over at once has no heal.
type fault struct {
	name, target string
	parts        []string // of a target that is a zone
	isEdit       bool
	at, lasts    time.Duration
	inject, heal func(*rig)
}

func (f fault) clashes(other fault) bool {
	return f.target == other.target || slices.Contains(f.parts, other.target) || slices.Contains(other.parts, f.target)
}

// A kind makes a fault, with a target of its choice.
type kind func(*schedule) fault

// A deck is dealt in a random order, so that each kind comes before any comes twice.
type deck []kind

func (d *deck) top(random *rand.Rand, all func() []kind) kind {
	if len(*d) == 0 {
		*d = all()
		random.Shuffle(len(*d), func(i, j int) { (*d)[i], (*d)[j] = (*d)[j], (*d)[i] })
	}
	return (*d)[0]
}

// A schedule deals faults and edits. It depends on nothing but its seed.
type schedule struct {
	random        *rand.Rand
	brief         bool
	faults, edits deck
	rounds        int
	layout        layout
	undo          *layout // what the next edit goes back to
}

func newSchedule(random *rand.Rand, first layout, brief bool) *schedule {
	return &schedule{random: random, brief: brief, layout: first}
}

// next returns a round of faults, no two of them on one target.
func (s *schedule) next() []fault {
	var round []fault
	s.rounds++
	edits := s.rounds == 1 || s.random.IntN(3) > 0
	// Some edits come when a server is already out, or a proxy has lost its lease.
	late := s.random.IntN(3) == 0
	for range 1 + s.random.IntN(3) {
		if s.layout.factor > 0 && s.rounds == 1 && len(round) == 0 {
			s.faults = deck{killZoneServers} // so even the shortest run loses a zone
		}
		f := s.faults.top(s.random, s.faultKinds)(s)
		if slices.ContainsFunc(round, f.clashes) {
			break
		}
		isLong := slices.Contains(absences, f.name) || f.name == cutOffServer
		f.at, f.lasts = s.upTo(latestFault), s.upTo(usualFault)
		if !s.brief && (isLong || s.random.IntN(5) == 0) {
			f.lasts = longFault + s.upTo(longestFault-longFault)
		}
		round, s.faults, edits = append(round, f), s.faults[1:], edits || isLong
		late = late || f.name == cutOffServer
	}
	if edits {
		edit := s.edit()
		edit.at = s.upTo(latestFault)
		if late {
			edit.at += slices.MaxFunc(round, func(a, b fault) int { return cmp.Compare(a.lasts, b.lasts) }).lasts / 2
		}
		round = append(round, edit)
	}
	return round
}

func (s *schedule) upTo(limit time.Duration) time.Duration {
	return time.Duration(s.random.Int64N(int64(limit)))
}

// kindNames lists every kind of fault and edit of a run.
func kindNames(first layout) []string {
	s, names := newSchedule(rand.New(rand.NewPCG(0, 0)), first, false), []string{rollback}
	for _, k := range slices.Concat(s.faultKinds(), s.editKinds()) {
		names = append(names, k(s).name)
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

var linkFaults = []struct {
	name   string
	inject func(*testbed.Relay)
}{
	{"cut", (*testbed.Relay).Cut},
	{"reset", (*testbed.Relay).Reset},
	{"stall", (*testbed.Relay).Stall},
	{"stall part of", (*testbed.Relay).StallSome},
	{"black-hole", (*testbed.Relay).BlackHole},
	{"delay", func(link *testbed.Relay) { link.Delay(40 * time.Millisecond) }},
}

var severances = []func(*testbed.Relay){(*testbed.Relay).Cut, (*testbed.Relay).Stall, (*testbed.Relay).BlackHole}

func (s *schedule) faultKinds() []kind {
	restart := onServer("restart a server empty", killServer, restartServer)
	all := []kind{
		restart, restart,
		onServer("pause a server", pauseServer, resumeServer),

		onProxy("kill a proxy", func(r *rig, i int) { r.proxies[i].Kill() }, restartProxy),
		onProxy("stop a proxy", func(r *rig, i int) { r.proxies[i].Signal(syscall.SIGTERM) }, restartProxy),
		onProxy("pause a proxy", pauseProxy, resumeProxy),

		onEtcd("kill an etcd member", 1, (*testbed.Server).Kill, (*testbed.Server).Restart),
		onEtcd("pause an etcd member", 1, (*testbed.Server).Pause, (*testbed.Server).Resume),
		onEtcd("kill etcd's quorum", 2, (*testbed.Server).Kill, (*testbed.Server).Restart),
		func(s *schedule) fault {
			f := onEtcd("restart etcd empty", etcdCount, (*testbed.Server).Kill, nil)(s)
			f.heal = (*rig).restartEtcdEmpty
			return f
		},
	}
	for _, f := range linkFaults {
		all = append(all,
			onEveryLink(f.name+" every link to a server", f.inject),
			onLinks(f.name+" a proxy's links to etcd", f.inject, toEtcd),
			onLinks(f.name+" a proxy's links to some servers", f.inject, toSomeServers))
	}
	for _, sever := range severances {
		all = append(all,
			onEveryLink(cutOffServer, sever),
			onLinks(cutFromEtcd, sever, toEtcd),
			onLinks(cutFromServer, sever, toOneServer),
			onLinks("cut a proxy off from etcd and from some servers", sever, toEtcd, toSomeServers),
			onProxy(pausedTooLong, pauseProxy, resumeProxy))
	}
	if s.layout.factor > 0 {
		all = append(all, zoneKinds()...)
	}
	return all
}

func killServer(r *rig, i int) {
	before := r.now()
	r.servers[i].Kill()
	r.observer.note(func(e *evidence) { e.emptied = append(e.emptied, event{serverName(i), before, r.now()}) })
}

func restartServer(r *rig, i int) { r.servers[i].Restart() }
func pauseServer(r *rig, i int)   { r.servers[i].Pause() }
func resumeServer(r *rig, i int)  { r.servers[i].Resume() }

func restartProxy(r *rig, i int) { r.proxies[i].Restart() }
func pauseProxy(r *rig, i int)   { r.proxies[i].Pause() }
func resumeProxy(r *rig, i int)  { r.proxies[i].Resume() }

func onServer(name string, inject, heal func(r *rig, i int)) kind {
	return func(s *schedule) fault {
		i := s.member().server
		if s.random.IntN(4) == 0 {
			i = s.random.IntN(serverCount) // it may be about to join
		}
		return fault{name: name, target: serverName(i), inject: func(r *rig) { inject(r, i) }, heal: func(r *rig) { heal(r, i) }}
	}
}

func onEveryLink(name string, inject func(*testbed.Relay)) kind {
	return onServer(name,
		func(r *rig, i int) { each(r.linksTo(i), inject) },
		func(r *rig, i int) { each(r.linksTo(i), (*testbed.Relay).Heal) })
}

func onProxy(name string, inject, heal func(r *rig, i int)) kind {
	return func(s *schedule) fault {
		i := s.random.IntN(proxyCount)
		return fault{name: name, target: proxyName(i), inject: func(r *rig) { inject(r, i) }, heal: func(r *rig) { heal(r, i) }}
	}
}

// A reach picks some of a proxy's links. servers is a random choice, whose first is in the pool.
type reach func(r *rig, proxy int, servers []int) []*testbed.Relay

func toEtcd(r *rig, proxy int, _ []int) []*testbed.Relay { return r.etcdLinks[proxy] }

func toOneServer(r *rig, proxy int, servers []int) []*testbed.Relay {
	return toSomeServers(r, proxy, servers[:1])
}

func toSomeServers(r *rig, proxy int, servers []int) (links []*testbed.Relay) {
	for _, i := range servers {
		links = append(links, r.serverLinks[proxy][i])
	}
	return links
}

// onLinks is one-sided: the other proxies keep their links.
func onLinks(name string, inject func(*testbed.Relay), reaches ...reach) kind {
	return func(s *schedule) fault {
		proxy := s.random.IntN(proxyCount)
		servers := append([]int{s.member().server}, s.random.Perm(serverCount)[:s.random.IntN(serverCount+1)]...)
		onEach := func(act func(*testbed.Relay)) func(*rig) {
			return func(r *rig) { each(reaches, func(links reach) { each(links(r, proxy, servers), act) }) }
		}
		return fault{name: name, target: proxyName(proxy), inject: onEach(inject), heal: onEach((*testbed.Relay).Heal)}
	}
}

const etcdName = "etcd"

func onEtcd(name string, count int, inject, heal func(*testbed.Server)) kind {
	return func(s *schedule) fault {
		members := s.random.Perm(etcdCount)[:count]
		onMembers := func(act func(*testbed.Server)) func(*rig) {
			return func(r *rig) { each(members, func(i int) { act(r.etcd[i]) }) }
		}
		return fault{name: name, target: etcdName, inject: onMembers(inject), heal: onMembers(heal)}
	}
}

func each[T any](items []T, act func(T)) {
	for _, item := range items {
		act(item)
	}
}
