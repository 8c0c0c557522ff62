package pool

import (
	"context"
	"maps"
	"net"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
)

// The time between two looks at one address.
const (
	minScoutPause = roleInterval * 3 / 4
	maxScoutPause = 30 * time.Second
)

// Scouts find out, for all loops of a process, whether an address that led to a
// replica now leads to a primary. Each look takes a connection of its own.
type Scouts struct {
	mu     sync.Mutex
	loops  []*Options
	looked map[string]time.Time // by address, for maxScoutPause
}

// Serve has a loop's backends use the scouts, and hear what they find.
func (s *Scouts) Serve(loop *Options) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loops, loop.Scouts = append(s.loops, loop), s
}

// look does nothing within pause of the last look. If hopeful, a server that does
// not tell its role counts as a primary.
func (s *Scouts) look(target Target, pause time.Duration, hopeful bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.looked[target.Address]) < max(pause, minScoutPause) {
		return
	}
	if s.looked == nil {
		s.looked = map[string]time.Time{}
	}
	maps.DeleteFunc(s.looked, func(_ string, at time.Time) bool { return time.Since(at) > maxScoutPause })
	s.looked[target.Address] = time.Now()
	loops := s.loops
	go func() {
		found, err := roleAt(loops[0].Resolver, target)
		if err != nil || found == roleReplica || found == roleUnknown && !hopeful {
			return
		}
		for _, loop := range loops {
			loop.Loop.Post(func() { loop.sites[target.Address].foundPrimary(loop.Loop.Now()) })
		}
	}()
}

func roleAt(resolver Resolver, target Target) (role, error) {
	conn, _, err := connect(context.Background(), resolver, target)
	if err != nil {
		return roleUnknown, err
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(dialTimeout))
	return askRole(conn, target.RESP3)
}

func askRole(conn net.Conn, resp3 bool) (role, error) {
	for _, question := range roleQuestions(resp3) {
		reply, _, err := exchangeWith(conn, resp.NewCodec(protocol.Limits{}), question)
		if found := roleIn(reply); err != nil || found != roleUnknown {
			return found, err
		}
	}
	return roleUnknown, nil
}
