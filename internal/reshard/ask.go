package reshard

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
)

// answer tries the sources that another proxy's sweep takes for dead.
func (a *agent) answer(ctx context.Context, change *diff.Change, poll plan.Poll) plan.ReshardReport {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	report := plan.ReshardReport{Poll: poll.ID}
	var mu sync.Mutex
	var tries sync.WaitGroup
	for _, node := range change.Nodes {
		if !node.Source || !slices.Contains(poll.Addresses, node.Address) {
			continue
		}
		for _, reaches := range []func() bool{
			func() bool { return ping(ctx, node.Old) == nil },
			func() bool { return a.Answers(ctx, pool.TargetAt(node.Old)) },
		} {
			tries.Go(func() {
				if reaches() {
					mu.Lock()
					defer mu.Unlock()
					report.Reached = append(report.Reached, node.Address)
				}
			})
		}
	}
	tries.Wait()
	slices.Sort(report.Reached)
	report.Reached = slices.Compact(report.Reached)
	return report
}

// awaitReturn reports an abandoned source that answers again. Clients use it until
// the switch, so what it holds is then worth copying after all.
func (w *sweeper) awaitReturn(ctx context.Context, source move.Server) {
	for ping(ctx, source.Place) != nil {
		if pause(ctx); ctx.Err() != nil {
			return
		}
	}
	w.update(func(s *Sweep) { s.report.Revived = append(slices.Clip(s.report.Revived), source.Node.Address) })
}

// ask runs one short request on a connection of its own.
func ask(ctx context.Context, place routing.Place, request func(context.Context, *pool.Conn) error) error {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	conn, err := bulk.Connect(ctx, place)
	if err != nil {
		return err
	}
	defer conn.Close()
	return request(ctx, conn)
}

// ping finds a hung server much sooner than a mover does, which has to allow for
// slow commands.
func ping(ctx context.Context, place routing.Place) error {
	return ask(ctx, place, func(ctx context.Context, conn *pool.Conn) error {
		if _, err := conn.Ping(ctx); err != nil {
			return fmt.Errorf("no answer: %w", err)
		}
		return nil
	})
}

// pingAll blames the first in the list that fails, so that it stays the same one.
func pingAll(ctx context.Context, servers []move.Server) error {
	return bulk.Each(servers, len(servers), func(server move.Server) error {
		err := ping(ctx, server.Place)
		if errors.As(err, new(*bulk.ServerError)) {
			return err
		}
		return bulk.Blame(server.Place, err)
	})
}

// keyCounts has how to ask a server for its number of keys, and what comes before
// that in the reply.
var keyCounts = map[protocol.Name]struct {
	request pool.Request
	prefix  string
}{
	protocol.Redis:     {pool.Command("DBSIZE"), ":"},
	protocol.Memcached: {pool.Request{Wire: []byte("stats\r\n"), Shape: protocol.Statistics}, "STAT curr_items "},
}

// estimate finds out how many keys there are to scan. Only a display of progress
// depends on it, so it runs beside the work and gives up at any failure.
func (w *sweeper) estimate(ctx context.Context, jobs []*Job) {
	var total int64
	for _, job := range jobs {
		for _, source := range job.sources {
			keys, known := countKeys(ctx, source.Place)
			if !known {
				return
			}
			total += keys
		}
	}
	w.update(func(s *Sweep) { s.report.Expected = total })
}

func countKeys(ctx context.Context, place routing.Place) (keys int64, known bool) {
	count := keyCounts[place.Pool.Protocol]
	err := ask(ctx, place, func(ctx context.Context, conn *pool.Conn) error {
		replies, err := conn.Do(ctx, count.request)
		if err == nil {
			_, rest, _ := strings.Cut(string(replies[0]), count.prefix)
			_, err = fmt.Sscan(rest, &keys)
		}
		return err
	})
	return keys, err == nil
}
