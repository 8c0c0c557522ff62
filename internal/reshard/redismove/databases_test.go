package redismove

import (
	"context"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

func TestSiblingsAreFollowedTogether(t *testing.T) {
	b := newBed(t)
	work := move.Work{
		Leaves:  func(source *diff.Node, _ []byte) (int, bool) { return source.Number, true },
		Arrives: func(*diff.Node, []byte) bool { return true }, AtOnce: 2, Batch: maxBatch,
		Pace:          func(context.Context, *diff.Node, int, int) error { return nil },
		CheckAttached: func() error { return nil },
	}
	for number := range 3 {
		pool := *b.pool
		pool.Access.Database = number
		server := func(index int, first routing.ServerID) move.Server {
			return move.Server{Node: &diff.Node{First: first, Database: number, Number: number}, Place: routing.Place{Pool: &pool, Server: index}}
		}
		work.Sources, work.Destinations = append(work.Sources, server(0, "old")), append(work.Destinations, server(1, "new"))
	}
	a := b.mover.Follow(work)
	defer a.Close()
	if err := inOrder(b.Context(), a.Open, a.Fill); err != nil {
		t.Fatal(err)
	}
	if trackers := b.from.Info("tracking_clients"); trackers != "1" {
		t.Errorf("%s connections track the source", trackers)
	}
	b.to.Want("OK", "SELECT", "2")
	// Database 2 gets its first key, a change that is not reported, and is emptied again.
	for _, change := range []string{"SELECT 2;XGROUP CREATE k one $ MKSTREAM", "XGROUP CREATE k two $", "DEL k"} {
		b.run(change)
		b.round(a)
		if want, got := content(b.from, "k"), content(b.to, "k"); got != want {
			t.Errorf("after %s, the copy is %s, want %s", change, got, want)
		}
	}
	if a.sources[1].copiedAny {
		t.Error("an empty database chased another's keys")
	}
	b.to.Want("OK", "FLUSHDB")
	if _, err := a.CatchUp(b.Context()); err == nil {
		t.Error("a round passed though a destination's database had been flushed")
	}
}
