package reshard

import (
	"context"
	"fmt"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// unswept returns the numbers of the databases on a source that hold clients' keys, or
// soon will, and that the reshard does not move: those that an earlier edit dropped, and
// those that this one adds.
func unswept(change *diff.Change, homes []string, source *diff.Node) (numbers []int) {
	if source.Number > 0 {
		return nil
	}
	most := 0
	for _, name := range homes {
		home, databases := change.Old.Pool(name), 0
		if declared, number, dropped := change.Old.DroppedDatabase(name); dropped {
			home, databases = declared, number+1
		} else if next := change.New.Pool(name); next != nil {
			databases = next.Databases
		}
		if home != nil && databases > max(most, home.Databases) && leadsTo(change, home, source) {
			most = databases
		}
	}
	if most == 0 {
		return nil
	}
	inUse := map[int]bool{}
	for _, node := range change.Nodes {
		if node.Old.Pool != nil && node.Old.Address() == source.Old.Address() {
			inUse[node.Database] = true
		}
	}
	for number := 1; number < most; number++ {
		if !inUse[source.Database+number] {
			numbers = append(numbers, number)
		}
	}
	return numbers
}

func leadsTo(change *diff.Change, home *routing.Pool, node *diff.Node) bool {
	for _, reached := range home.Reach() {
		for i := range reached.Servers {
			if change.Node(routing.Place{Pool: reached, Server: i}) == node {
				return true
			}
		}
	}
	return false
}

// checkUnswept fails if the move would leave such keys behind. They would be missing
// when their database came back, and old if their server did too.
func (w *sweeper) checkUnswept(ctx context.Context, source *diff.Node) error {
	numbers := unswept(w.sweep.change, w.homes, source)
	if len(numbers) == 0 {
		return nil
	}
	return ask(ctx, source.Old, func(ctx context.Context, conn *pool.Conn) error {
		reply, err := conn.Command(ctx, "INFO", "keyspace")
		if err != nil {
			return err
		}
		keyspace := reply.Info()
		for _, number := range numbers {
			if keyspace["db"+strconv.Itoa(source.Database+number)] != "" {
				return fmt.Errorf("%w: %s has keys in database %d, which the pool does not use now, so they would be left behind; "+
					"set databases: %d in an edit of its own, or empty that database on the servers", move.ErrImpossible, source.Old, source.Database+number, numbers[len(numbers)-1]+1)
			}
		}
		return nil
	})
}
