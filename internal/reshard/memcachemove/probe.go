package memcachemove

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
)

// Probe implements move.Prober.
func (mover) Probe(ctx context.Context, path move.Path) error {
	s := newSource(path.From)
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
	c.send([]byte("stats settings\r\n"))
	for {
		line, err := c.line()
		switch text := string(line); {
		case err != nil:
			return nil, err
		case text == "STAT lru_crawler no\r\n", text == "STAT dump_enabled no\r\n":
			return move.Blame(c.place, errors.New("it does not list its keys, as when run with -X or -o no_lru_crawler")), nil
		case text == "END\r\n":
			return nil, nil
		case !strings.HasPrefix(text, "STAT "):
			return nil, move.Blame(c.place, unexpected(line))
		}
	}
}

func tryPlaceholder(from, to client) (obstacle, err error) {
	key := []byte(protocol.ReservedPrefix + "probe:" + rand.Text())
	to.send(claimRequest(key, bySweep, ""))
	claim, err := to.status()
	if err != nil {
		return nil, err
	}
	from.send(inspectRequest(key))
	echo, err := from.status()
	if err != nil {
		return nil, err
	}
	switch {
	case claim.cas == 0:
		obstacle = move.Blame(to.place, errNoCAS)
	case echo.code != miss:
		obstacle = errors.New("they are the same server")
	}
	to.send(deleteRequest(key))
	_, err = to.status()
	return obstacle, err
}
