package stamp

import (
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// BeatInterval is how often a proxy on a routing file visits its servers.
	BeatInterval = 2 * time.Second
	// BeatLife is how long it may serve after a visit. It outlasts two that fail.
	BeatLife = 3 * BeatInterval
	// silence is how long without another's beat shows that nobody else serves.
	silence = BeatLife + time.Second
)

// A Beat is a sign of life from a proxy on a routing file. Each replaces the last,
// so a proxy that finds its own knows that no other has been there since.
type Beat struct {
	Proxy string `json:"proxy"`
	Seat  string `json:"seat,omitempty"`
	// Alone spares the next proxy the wait, if this one is known to have stopped.
	Alone bool `json:"alone,omitempty"`
	Left  bool `json:"left,omitempty"`
}

// Company finds out whether other proxies on routing files share this one's servers.
type Company struct {
	// Self has this proxy's ID and seat.
	Self Beat
	// SharedSeat says that a predecessor in the same seat may still be serving.
	SharedSeat bool
	// Visited hears of each visit: when it began, whether the server answered at all,
	// and the epoch that it showed.
	Visited func(asked time.Time, reached bool, epoch int64)

	mu sync.Mutex
	// doubted is when others will have been silent for long enough, or zero after that.
	doubted time.Time
	peer    string
	left    bool
}

// Alone reports whether no other proxy serves from these servers.
func (c *Company) Alone() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.doubted.IsZero()
}

// Peer names a proxy that is known to serve from them. With none, and not Alone, it is too early to say.
func (c *Company) Peer() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.peer
}

// reassures reports whether finding a beat shows that no other proxy has served since this one's last.
func (c *Company) reassures(found Beat) bool {
	return found.Proxy == "" || found.Proxy == c.Self.Proxy || found.Alone && c.hasStopped(found)
}

func (c *Company) hasStopped(found Beat) bool {
	return found.Left || c.precedes(found) && !c.SharedSeat
}

func (c *Company) precedes(found Beat) bool { return found.Seat != "" && found.Seat == c.Self.Seat }

// beat returns what to leave in place of the one that was found.
func (c *Company) beat(found Beat) Beat {
	c.mu.Lock()
	defer c.mu.Unlock()
	return Beat{Proxy: c.Self.Proxy, Seat: c.Self.Seat, Alone: c.doubted.IsZero() && c.reassures(found), Left: c.left}
}

// note takes in a visit. The beat that an earlier one left tells a live proxy from
// one that was killed before this one came.
func (c *Company) note(left, found Beat, asked time.Time) (changed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	alone, peer := c.doubted.IsZero(), c.peer
	switch {
	case !c.reassures(found):
		if c.doubted = time.Now().Add(silence); left.Proxy != "" && !found.Left && !c.precedes(found) && c.peer == "" {
			c.peer = found.Proxy
		}
	case asked.After(c.doubted):
		c.doubted, c.peer = time.Time{}, ""
	}
	return alone != c.doubted.IsZero() || peer != c.peer
}

// Announce makes this proxy known on the servers without a plan. It returns those
// that answered, and the latest epoch among them.
func (c *Company) Announce(servers Servers) (answered Servers, epoch int64) {
	epochs := survey(servers, func(_ routing.Location, store Store) (int64, error) {
		asked := time.Now()
		before, _, err := Files.update(store, 0, func() bool { return true }, func(s *Stamp) { s.Beat = c.beat(s.Beat) })
		if err == nil {
			c.note(Beat{}, before.Beat, asked)
		}
		return before.Epoch, err
	})
	for _, found := range epochs {
		epoch = max(epoch, found)
	}
	return among(servers, epochs), epoch
}

// Leave tells the servers that this proxy has stopped serving.
func (c *Company) Leave(servers Servers) {
	c.mu.Lock()
	c.left = true
	c.mu.Unlock()
	c.Announce(servers)
}
