package pool

import (
	"context"
	"maps"
	"sync"
	"time"
)

// The time between two checks of one address.
const (
	minRoleCheckPause = roleInterval * 3 / 4
	maxRoleCheckPause = 30 * time.Second
)

// A RoleFinder finds out, for all loops of a process, whether an address that led to a
// replica now leads to a primary. Each check takes a connection of its own.
type RoleFinder struct {
	mu        sync.Mutex
	loops     []*Options
	checkedAt map[string]time.Time // by address, for maxRoleCheckPause
}

// Serve has a loop's backends use the finder, and hear what it finds.
func (f *RoleFinder) Serve(loop *Options) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.loops, loop.RoleFinder = append(f.loops, loop), f
}

// check does nothing within pause of the last. With assumePrimary, a server that
// does not tell its role counts as a primary.
func (f *RoleFinder) check(target Target, pause time.Duration, assumePrimary bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.checkedAt[target.Address]) < max(pause, minRoleCheckPause) {
		return
	}
	if f.checkedAt == nil {
		f.checkedAt = map[string]time.Time{}
	}
	maps.DeleteFunc(f.checkedAt, func(_ string, at time.Time) bool { return time.Since(at) > maxRoleCheckPause })
	f.checkedAt[target.Address] = time.Now()
	loops := f.loops
	go func() {
		found, err := roleAt(loops[0].Resolver, target)
		if err != nil || found == roleReplica || found == roleUnknown && !assumePrimary {
			return
		}
		for _, loop := range loops {
			loop.Loop.Post(func() { loop.groups[target.Address].foundPrimary(loop.Loop.Now()) })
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
	for _, question := range roleQuestions[target.RESP3] {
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
