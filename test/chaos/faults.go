package chaos

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/testbed"
)

const (
	shortestRound = 3 * time.Second
	latestFault   = 2 * time.Second
	// longestFault outlasts a lease and a breaker, while short ones stay under a timeout.
	longestFault = 5 * time.Second
)

// editName is that of the one fault that is no failure, and is counted apart.
const editName = "edit routing"

// A fault is one disturbance. One that is over at once has no heal.
type fault struct {
	name, target string
	at, lasts    time.Duration
	inject, heal func(*rig)
}

// A schedule deals faults from a shuffled deck, so that each kind comes before
// any comes twice. It depends on nothing but its seed.
type schedule struct {
	random *rand.Rand
	deck   []func(*schedule) fault
	layout layout
	rounds int
}

func newSchedule(random *rand.Rand) *schedule { return &schedule{random: random, layout: firstLayout} }

// next returns a round of faults, no two of them on one target.
func (s *schedule) next() []fault {
	var round []fault
	if s.rounds++; s.rounds == 1 || s.random.IntN(3) > 0 {
		round = append(round, s.edit())
	}
	for range 1 + s.random.IntN(3) {
		if len(s.deck) == 0 {
			s.deck = kinds()
			s.random.Shuffle(len(s.deck), func(i, j int) { s.deck[i], s.deck[j] = s.deck[j], s.deck[i] })
		}
		f := s.deck[0](s)
		if slices.ContainsFunc(round, func(other fault) bool { return other.target == f.target }) {
			break
		}
		f.at, f.lasts = s.upTo(latestFault), s.upTo(longestFault)
		round, s.deck = append(round, f), s.deck[1:]
	}
	return round
}

func (s *schedule) upTo(limit time.Duration) time.Duration {
	return time.Duration(s.random.Int64N(int64(limit)))
}

func (s *schedule) edit() fault {
	l, before := &s.layout, s.layout
	for l.weights == before.weights && l.placement == before.placement {
		switch i := s.random.IntN(serverCount); {
		case s.random.IntN(6) == 0:
			l.placement = []string{"ring", "rendezvous", "ketama"}[s.random.IntN(3)]
		case l.weights[i] > 0 && s.random.IntN(2) == 0 && len(slices.DeleteFunc(slices.Clone(l.weights[:]), isZero)) > 3:
			l.weights[i] = 0
		default:
			l.weights[i] = 1 + s.random.IntN(3)
		}
	}
	if s.random.IntN(2) == 0 {
		l.pinned = register(s.random.IntN(busyRegisters))
	}
	edited := *l
	return fault{name: editName, target: fmt.Sprint(edited), at: s.upTo(latestFault), inject: func(r *rig) {
		r.layout = edited
		r.store()
	}}
}

func isZero(n int) bool { return n == 0 }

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

func kinds() []func(*schedule) fault {
	all := []func(*schedule) fault{
		onServer("restart a server empty",
			func(r *rig, i int) { r.observer.noteEmptied(serverName(i)); r.servers[i].Kill() },
			func(r *rig, i int) { r.servers[i].Restart() }),
		onServer("pause a server", func(r *rig, i int) { r.servers[i].Pause() }, func(r *rig, i int) { r.servers[i].Resume() }),

		onProxy("kill a proxy", func(r *rig, i int) { r.proxies[i].Kill() }, restartProxy),
		onProxy("stop a proxy", func(r *rig, i int) { r.proxies[i].Signal(syscall.SIGTERM) }, restartProxy),
		onProxy("pause a proxy", func(r *rig, i int) { r.proxies[i].Pause() }, func(r *rig, i int) { r.proxies[i].Resume() }),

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
			onServer(f.name+" the link to a server",
				func(r *rig, i int) { f.inject(r.serverLinks[i]) }, func(r *rig, i int) { r.serverLinks[i].Heal() }),
			onProxy(f.name+" a proxy's links to etcd",
				func(r *rig, i int) { each(r.etcdLinks[i], f.inject) },
				func(r *rig, i int) { each(r.etcdLinks[i], (*testbed.Relay).Heal) }))
	}
	return all
}

func restartProxy(r *rig, i int) { r.proxies[i].Restart() }

func onServer(name string, inject, heal func(r *rig, i int)) func(*schedule) fault {
	return func(s *schedule) fault {
		i := s.random.IntN(serverCount)
		return fault{name: name, target: serverName(i), heal: func(r *rig) { heal(r, i) }, inject: func(r *rig) {
			r.observer.noteTrouble(serverName(i))
			inject(r, i)
		}}
	}
}

func onProxy(name string, inject, heal func(r *rig, i int)) func(*schedule) fault {
	return func(s *schedule) fault {
		i := s.random.IntN(proxyCount)
		return fault{name: name, target: proxyName(i), inject: func(r *rig) { inject(r, i) }, heal: func(r *rig) { heal(r, i) }}
	}
}

func onEtcd(name string, count int, inject, heal func(*testbed.Server)) func(*schedule) fault {
	return func(s *schedule) fault {
		members := s.random.Perm(etcdCount)[:count]
		onMembers := func(act func(*testbed.Server)) func(*rig) {
			return func(r *rig) { each(members, func(i int) { act(r.etcd[i]) }) }
		}
		return fault{name: name, target: "(etcd)", inject: onMembers(inject), heal: onMembers(heal)}
	}
}

func each[T any](items []T, act func(T)) {
	for _, item := range items {
		act(item)
	}
}
