package redismove

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
)

const (
	// maxPending bounds the pending entries of one large stream, which are compared in memory.
	maxPending = 1 << 20
	// idleSlack is how far two servers may differ on when an entry was delivered.
	idleSlack = time.Second
)

// A group is a consumer group.
type group struct {
	fields    map[string]resp.Value // as XINFO GROUPS has them
	consumers map[string]bool
	pending   map[entryID]delivery
}

type delivery struct {
	consumer string
	count    int64
	at       time.Time // by the proxy's clock; zero if its consumer has given it back
}

func (d delivery) matches(other delivery) bool {
	return d.consumer == other.consumer && d.count == other.count && d.at.Sub(other.at).Abs() < idleSlack
}

func readGroups(ctx context.Context, s *server, key []byte) (map[string]*group, error) {
	listed, err := s.do(ctx, "XINFO", "GROUPS", key)
	if err != nil {
		return nil, err
	}
	groups, total := map[string]*group{}, int64(0)
	for _, reply := range listed.Items() {
		g := &group{reply.Fields(), map[string]bool{}, map[entryID]delivery{}}
		if total += g.fields["pending"].Int(); total > maxPending {
			return nil, s.blame(fmt.Errorf("%w: a stream has over %d pending entries; acknowledge some", move.ErrImpossible, maxPending))
		}
		name := g.fields["name"].Text()
		if err := g.read(ctx, s, key, name); err != nil {
			return nil, err
		}
		groups[name] = g
	}
	return groups, nil
}

func (g *group) read(ctx context.Context, s *server, key []byte, name string) error {
	consumers, err := s.do(ctx, "XINFO", "CONSUMERS", key, name)
	for _, reply := range consumers.Items() {
		g.consumers[reply.Field("name").Text()] = true
	}
	for start, more := "-", g.fields["pending"].Int() > 0; more && err == nil; {
		var reply resp.Value
		asked := time.Now()
		reply, err = s.do(ctx, "XPENDING", key, name, start, "+", maxPiece)
		page := reply.Items()
		for _, item := range page {
			parts := item.Items() // ID, consumer, idle time, deliveries
			if len(parts) < 4 {
				return s.blame(errors.New("its reply to XPENDING lacks a field"))
			}
			d := delivery{consumer: parts[1].Text(), count: parts[3].Int()}
			if idle := parts[2].Int(); idle >= 0 {
				d.at = asked.Add(-time.Duration(idle) * time.Millisecond)
			}
			g.pending[parseID(parts[0])], start = d, "("+parts[0].Text()
		}
		more = len(page) == maxPiece && len(g.pending) <= maxPending
	}
	return err
}

// pendingAfter returns the IDs in order.
func (s *stream) pendingAfter(last entryID) (ids []entryID) {
	for _, g := range s.groups {
		for id := range g.pending {
			if id.compare(last) > 0 {
				ids = append(ids, id)
			}
		}
	}
	slices.SortFunc(ids, entryID.compare)
	return slices.Compact(ids)
}

func (m *mirror) setGroups(ctx context.Context) error {
	var commands []pool.Request
	for name := range m.copied.groups {
		if m.from.groups[name] == nil {
			commands = append(commands, cmd("XGROUP", "DESTROY", m.copied.key, name))
		}
	}
	for name, g := range m.from.groups {
		commands = append(commands, g.replacing(m.copied.groups[name], m.copied.key, name)...)
	}
	return m.commitAll(ctx, commands)
}

// replacing returns the commands that turn old, which may be nil, into g.
func (g *group) replacing(old *group, key []byte, name string) []pool.Request {
	verb := "SETID"
	if old == nil {
		old, verb = &group{}, "CREATE"
	}
	position := [][]byte{g.fields["last-delivered-id"].Bytes()}
	if read := g.fields["entries-read"].Bytes(); read != nil {
		position = append(position, []byte("ENTRIESREAD"), read)
	}
	commands := []pool.Request{cmd("XGROUP", verb, key, name, position)}
	for consumer := range g.consumers {
		if !old.consumers[consumer] {
			commands = append(commands, cmd("XGROUP", "CREATECONSUMER", key, name, consumer))
		}
	}
	for id := range old.pending {
		if _, still := g.pending[id]; !still {
			commands = append(commands, cmd("XACK", key, name, id))
		}
	}
	for _, id := range slices.SortedFunc(maps.Keys(g.pending), entryID.compare) {
		d := g.pending[id]
		switch was, known := old.pending[id]; {
		case known && d.matches(was):
		case d.at.IsZero():
			commands = append(commands, cmd("XNACK", key, name, "FAIL", "IDS", 1, id, "RETRYCOUNT", d.count, "FORCE"))
		default:
			commands = append(commands, cmd("XCLAIM", key, name, d.consumer, 0, id, "IDLE", time.Since(d.at).Milliseconds(), "RETRYCOUNT", d.count, "FORCE", "JUSTID"))
		}
	}
	for consumer := range old.consumers {
		if !g.consumers[consumer] {
			commands = append(commands, cmd("XGROUP", "DELCONSUMER", key, name, consumer))
		}
	}
	return commands
}
