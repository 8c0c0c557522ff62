package memcachemove

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
)

// Probe implements move.Prober.
func (mover) Probe(ctx context.Context, path move.Path) error {
	s := newLinks()
	defer s.Close()
	var obstacle error
	err := s.Use(ctx, func(c []client) (err error) {
		for _, server := range c {
			if obstacle, err = checkSettings(server); obstacle != nil || err != nil {
				return err
			}
		}
		obstacle, err = tryPlaceholder(c[0], c[1])
		return err
	}, path.From, path.To)
	if obstacle != nil {
		return fmt.Errorf("%w from %q to %q: %w", move.ErrImpossible, move.Name(path.From), move.Name(path.To), obstacle)
	}
	return err
}

func checkSettings(c client) (obstacle, err error) {
	settings, err := c.stats("settings")
	if settings["lru_crawler"] == "no" || settings["dump_enabled"] == "no" {
		return move.Blame(c.place, errors.New("it does not list its keys, as when run with -X or -o no_lru_crawler")), nil
	}
	return nil, err
}

func tryPlaceholder(from, to client) (obstacle, err error) {
	key := []byte(protocol.ReservedPrefix + "probe:" + rand.Text())
	to.send(metaLine("mg", key, " c N60"))
	claim, err := to.status()
	if err != nil {
		return nil, err
	}
	from.send(tokenRequest(key))
	echo, err := from.status()
	if err != nil {
		return nil, err
	}
	switch {
	case claim.code == miss:
		obstacle = move.Blame(to.place, errNoMemory)
	case claim.cas == 0:
		obstacle = move.Blame(to.place, errNoCAS)
	case echo.code != miss:
		obstacle = errors.New("they are the same server")
	}
	to.send(metaLine("md", key, ""))
	_, err = to.status()
	return obstacle, err
}
