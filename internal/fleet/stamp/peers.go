package stamp

import (
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// HeartbeatInterval is how often a proxy on a routing file visits its servers.
	HeartbeatInterval = 2 * time.Second
	// HeartbeatTTL is how long it may serve after a visit. It outlasts two that fail.
	HeartbeatTTL = 3 * HeartbeatInterval
	// silence is how long without another's heartbeat shows that nobody else serves.
	silence = HeartbeatTTL + time.Second
)

// A Heartbeat is a sign of life from a proxy on a routing file. Each replaces the last,
// so a proxy that finds its own knows that no other has been there since.
type Heartbeat struct {
	Proxy       string `json:"proxy"`
	AdminSocket string `json:"seat,omitempty"`
	// Alone spares the next proxy the wait, if this one is known to have stopped.
	Alone bool `json:"alone,omitempty"`
	Left  bool `json:"left,omitempty"`
}

// Peers finds out whether other proxies on routing files share this one's servers.
type Peers struct {
	// Self has this proxy's ID and admin socket.
	Self Heartbeat
	// Successor says that the process that had the admin socket before may still be serving.
	Successor bool
	// Visited hears of each visit: when it began, whether the server answered at all,
	// and the epoch that it showed.
	Visited func(asked time.Time, reached bool, epoch int64)

	mu sync.Mutex
	// aloneAt is when others will have been silent for long enough. It is zero once they have.
	aloneAt time.Time
	peer    string // one that is known to be alive
	left    bool
}

// Alone reports whether no other proxy serves from these servers. If one may, peer
// names it, or is empty while it is too early to say.
func (p *Peers) Alone() (alone bool, peer string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.aloneAt.IsZero(), p.peer
}

// showsNoPeer reports whether finding a heartbeat shows that no other proxy has served since this one's last.
func (p *Peers) showsNoPeer(found Heartbeat) bool {
	stopped := found.Left || p.fromPredecessor(found) && !p.Successor
	return found.Proxy == "" || found.Proxy == p.Self.Proxy || found.Alone && stopped
}

// fromPredecessor reports whether a heartbeat is from an earlier process with this admin socket.
func (p *Peers) fromPredecessor(found Heartbeat) bool {
	return found.AdminSocket != "" && found.AdminSocket == p.Self.AdminSocket
}

// nextBeat returns what to leave in place of the one that was found.
func (p *Peers) nextBeat(found Heartbeat) Heartbeat {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Heartbeat{Proxy: p.Self.Proxy, AdminSocket: p.Self.AdminSocket, Alone: p.aloneAt.IsZero() && p.showsNoPeer(found), Left: p.left}
}

// note takes in a visit. The heartbeat that an earlier one left tells a live proxy from
// one that was killed before this one came.
func (p *Peers) note(left, found Heartbeat, asked time.Time) (changed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	alone, peer := p.aloneAt.IsZero(), p.peer
	switch {
	case !p.showsNoPeer(found):
		if p.aloneAt = time.Now().Add(silence); left.Proxy != "" && !found.Left && !p.fromPredecessor(found) && p.peer == "" {
			p.peer = found.Proxy
		}
	case asked.After(p.aloneAt):
		p.aloneAt, p.peer = time.Time{}, ""
	}
	return alone != p.aloneAt.IsZero() || peer != p.peer
}

// Announce makes this proxy known on the servers without a plan. It returns those
// that answered, and the latest epoch among them.
func (p *Peers) Announce(servers Servers) (answered Servers, epoch int64) {
	epochs := askAll(servers, func(_ routing.Location, store Store) (int64, error) {
		asked := time.Now()
		before, _, err := Files.update(store, 0, func() bool { return true }, func(s *Stamp) { s.Heartbeat = p.nextBeat(s.Heartbeat) })
		if err == nil {
			p.note(Heartbeat{}, before.Heartbeat, asked)
		}
		return before.Epoch, err
	})
	for _, found := range epochs {
		epoch = max(epoch, found)
	}
	return among(servers, epochs), epoch
}

// Leave tells the servers that this proxy has stopped serving.
func (p *Peers) Leave(servers Servers) {
	p.mu.Lock()
	p.left = true
	p.mu.Unlock()
	p.Announce(servers)
}
