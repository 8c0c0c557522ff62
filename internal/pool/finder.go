package pool

import (
	"context"
	"maps"
	"sync"
	"time"
)

// The time between two looks at one address.
const (
	minLookPause = roleInterval * 3 / 4
	maxLookPause = 30 * time.Second
)

// A RoleFinder finds out, for all loops of a process, whether an address that led to a
// replica now leads to a primary. Each look takes a connection of its own.
type RoleFinder struct {
	mu     sync.Mutex
	loops  []*Options
	looked map[string]time.Time // by address, for maxLookPause
}

// Serve has a loop's backends use the finder, and hear what it finds.
func (f *RoleFinder) Serve(loop *Options) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.loops, loop.RoleFinder = append(f.loops, loop), f
}

// look does nothing within pause of the last look. If hopeful, a server that does
// not tell its role counts as a primary.
func (f *RoleFinder) look(target Target, pause time.Duration, hopeful bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.looked[target.Address]) < max(pause, minLookPause) {
		return
	}
	if f.looked == nil {
		f.looked = map[string]time.Time{}
	}
	maps.DeleteFunc(f.looked, func(_ string, at time.Time) bool { return time.Since(at) > maxLookPause })
	f.looked[target.Address] = time.Now()
	loops := f.loops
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
	socket, _, err := connect(context.Background(), resolver, target)
	if err != nil {
		return roleUnknown, err
	}
	conn := newConn(socket, target.Protocol, maxHandshakeReply)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
	defer cancel()
	for _, question := range roleQuestions(target.RESP3) {
		replies, err := conn.Do(ctx, Request{Wire: question})
		if err != nil {
			return roleUnknown, err
		}
		if found := roleIn(replies[0]); found != roleUnknown {
			return found, nil
		}
	}
	return roleUnknown, nil
}
