package redismove

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gomodule/redigo/redis"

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
	record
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
	listed, err := redis.Values(s.do(ctx, "XINFO", "GROUPS", key))
	if err != nil {
		return nil, err
	}
	groups, total := map[string]*group{}, int64(0)
	for _, reply := range listed {
		g := &group{parseRecord(reply), map[string]bool{}, map[entryID]delivery{}}
		if total += g.number("pending"); total > maxPending {
			return nil, s.blame(fmt.Errorf("%w: a stream has over %d pending entries; acknowledge some", move.ErrImpossible, maxPending))
		}
		name, _ := redis.String(g.record["name"], nil)
		if err := g.read(ctx, s, key, name); err != nil {
			return nil, err
		}
		groups[name] = g
	}
	return groups, nil
}

func (g *group) read(ctx context.Context, s *server, key []byte, name string) error {
	consumers, err := redis.Values(s.do(ctx, "XINFO", "CONSUMERS", key, name))
	for _, reply := range consumers {
		consumer, _ := redis.String(parseRecord(reply)["name"], nil)
		g.consumers[consumer] = true
	}
	for start, more := "-", g.number("pending") > 0; more && err == nil; {
		var page []any
		asked := time.Now()
		page, err = redis.Values(s.do(ctx, "XPENDING", key, name, start, "+", maxPiece))
		for _, reply := range page {
			var id []byte
			var d delivery
			var idle int64
			parts, _ := reply.([]any)
			if _, err := redis.Scan(parts, &id, &d.consumer, &idle, &d.count); err != nil {
				return s.blame(err)
			}
			if idle >= 0 {
				d.at = asked.Add(-time.Duration(idle) * time.Millisecond)
			}
			g.pending[parseID(id)], start = d, "("+string(id)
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
	var commands []command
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
func (g *group) replacing(old *group, key []byte, name string) []command {
	position := cmd("XGROUP", "SETID", key, name, g.record["last-delivered-id"])
	if old == nil {
		old, position.args[0] = &group{}, "CREATE"
	}
	if read := g.record["entries-read"]; read != nil {
		position.args = position.args.Add("ENTRIESREAD", read)
	}
	commands := []command{position}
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
