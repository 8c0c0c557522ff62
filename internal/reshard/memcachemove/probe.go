package memcachemove

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// Probe tries a path with a reserved key. An error that wraps move.ErrImpossible is a
// reason to reject the edit; any other may pass.
func Probe(ctx context.Context, path move.Path) error {
	client := bulk.NewClient()
	defer client.Close()
	return bulk.UseBoth(ctx, client, path.From, path.To, func(from, to bulk.Server) error {
		obstacle, err := findObstacle(ctx, from, to)
		if obstacle != nil {
			return fmt.Errorf("%w from %q to %q: %w", move.ErrImpossible, bulk.Name(path.From), bulk.Name(path.To), obstacle)
		}
		return err
	})
}

func findObstacle(ctx context.Context, from, to bulk.Server) (obstacle, err error) {
	for _, s := range []bulk.Server{from, to} {
		settings, err := s.Stats(ctx, "settings")
		if err != nil {
			return nil, err
		}
		if settings["lru_crawler"] == "no" || settings["dump_enabled"] == "no" {
			return s.Blame(errors.New("it does not list its keys, as when run with -X or -o no_lru_crawler")), nil
		}
	}
	probe := store.Slot{Key: []byte(protocol.ReservedPrefix + "probe:" + rand.Text())}
	claim, err := store.Items{Deadline: 60}.Claim(probe).Do(ctx, to.Conn) // a date so early counts from now
	if claim.Outcome == store.Unexpected {
		obstacle = to.Blame(err)
	} else if err != nil {
		return nil, to.Blame(err)
	} else if echo, err := (store.Items{}).Claim(probe).Do(ctx, from.Conn); err != nil {
		return nil, from.Blame(err)
	} else if echo.Outcome != store.Absent {
		obstacle = errors.New("they are the same server")
	}
	_, err = store.For(protocol.Memcached).Delete(probe.Key).Do(ctx, to.Conn)
	return obstacle, to.Blame(err)
}
