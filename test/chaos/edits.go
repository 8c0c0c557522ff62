package chaos

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	// homePool is the listeners', and keeps the logs. Its prefixes lead the other keys
	// to a second pool on the same servers, which is free to change its name.
	homePool  = "main"
	positions = 5
	// secondAddress ends the name of another socket that leads to the same server.
	secondAddress = "-again"

	rollback = "roll back an edit"
)

// A layout is what routing edits change.
type layout struct {
	members   [positions]member
	renames   int // of the second pool
	placement string
	pinned    string
	factor    int // 0 unless the run is replicated
}

// A member is a line in a pool's list of servers.
type member struct {
	name     string
	server   int
	bySecond bool // it has the server's second address
	weight   int  // 0 leaves it out
}

var firstLayout = layout{
	members:   [positions]member{{"a", 0, false, 1}, {"b", 1, false, 1}, {"c", 2, false, 1}, {"d", 3, false, 1}, {"e", 4, false, 0}},
	placement: "ring", pinned: register(0),
}

func (m member) socket() string {
	if m.bySecond {
		return serverName(m.server) + secondAddress
	}
	return serverName(m.server)
}

func (m member) fields() string {
	return fmt.Sprintf(`name: %s, address: "unix:/proc/self/cwd/%s", weight: %d`, m.name, m.socket(), m.weight)
}

// serverAt names the server that an address leads to.
func serverAt(address string) string { return strings.TrimSuffix(path.Base(address), secondAddress) }

func (l *layout) listed() (members []*member) {
	for i := range l.members {
		if m := &l.members[i]; m.weight > 0 {
			members = append(members, m)
		}
	}
	return members
}

func (l *layout) secondPool() string { return fmt.Sprint("data", l.renames) }

func (l *layout) String() string {
	text := l.secondPool() + " " + l.placement
	if l.factor > 0 {
		text = fmt.Sprint("factor ", l.factor, " ", l.placement)
	}
	for _, m := range l.listed() {
		text += fmt.Sprintf(", %s=%s×%d", m.name, m.socket(), m.weight)
	}
	return text
}

// document sets only what a run cannot do without: failover that needs no operator,
// keys that turn hot under a small load, and moves slow enough for a fault to hit.
func (l *layout) document(name protocol.Name) string {
	if l.factor > 0 {
		return l.replicatedDocument()
	}
	common := fmt.Sprintf(`
    protocol: %s
    placement: %s
    failover: {to: next, on_lost_track: flush}
    reshard_rate: 200
    servers:`, name, l.placement)
	for _, m := range l.listed() {
		common += "\n      - {" + m.fields() + "}"
	}
	return fmt.Sprintf(`pools:
  %[1]s:%[3]s
    hot_keys: {min_rate: 100}
    prefixes: {"key:": %[2]s, "{queue": %[2]s}
  %[2]s:%[3]s
    hot_keys: {min_rate: 100, pinned: [%[4]q]}
`, homePool, l.secondPool(), common, l.pinned)
}

var reweigh = onLayout("add, remove or reweigh a server", (*schedule).reweigh)

func (s *schedule) editKinds() []kind {
	readdress := onLayout("point a name at the spare server", (*schedule).readdress)
	particular := []kind{onLayout("rename a pool", func(s *schedule) { s.layout.renames++ })}
	if s.layout.factor > 0 {
		particular = factorEdits()
	}
	return slices.Concat([]kind{
		reweigh, reweigh, reweigh, readdress, readdress,
		onLayout("change the placement", func(s *schedule) {
			// Not ketama, which has no hash tags unless it is given them.
			s.layout.placement = []string{"ring", "rendezvous", "slots"}[s.random.IntN(3)]
		}),
		onLayout("rename a server", func(s *schedule) {
			m := s.member()
			m.name = fmt.Sprint(m.name[:1], s.rounds)
		}),
	}, particular, []kind{
		onLayout("give a server its other address", func(s *schedule) {
			m := s.member()
			m.bySecond = !m.bySecond
		}),
	})
}

func (s *schedule) edit() fault {
	if s.rounds == 1 {
		return reweigh(s) // so even the shortest run moves keys
	}
	if undo := s.undo; undo != nil {
		s.layout, s.undo = *undo, nil
		return storing(rollback, s.layout)
	}
	f := s.edits.top(s.random, s.editKinds)(s)
	s.edits = s.edits[1:]
	return f
}

func onLayout(name string, change func(*schedule)) kind {
	return func(s *schedule) fault {
		for before := s.layout; s.layout == before; {
			change(s)
		}
		if s.random.IntN(2) == 0 {
			s.layout.pinned = register(s.random.IntN(busyRegisters))
		}
		return storing(name, s.layout)
	}
}

func storing(name string, l layout) fault {
	return fault{name: name, target: l.String(), isEdit: true, inject: func(r *rig) {
		r.layout = l
		r.store()
	}}
}

// member picks one that is in the pool.
func (s *schedule) member() *member {
	listed := s.layout.listed()
	return listed[s.random.IntN(len(listed))]
}

func (s *schedule) reweigh() {
	if m := &s.layout.members[s.random.IntN(positions)]; m.weight > 0 && s.random.IntN(2) == 0 && len(s.layout.listed()) > 3 {
		m.weight = 0
	} else {
		m.weight = 1 + s.random.IntN(3)
	}
}

// readdress is mostly rolled back by the next edit.
func (s *schedule) readdress() {
	if before := s.layout; s.random.IntN(4) > 0 {
		s.undo = &before
	}
	spare := serverCount * (serverCount - 1) / 2 // the sum of all, less those in use
	for _, m := range s.layout.members {
		spare -= m.server
	}
	s.member().server = spare
}
