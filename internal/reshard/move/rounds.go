package move

import (
	"errors"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// InRounds takes keys to a place in batches. step returns those of a batch that
// lost their fence there, and gets them again, for at most maxRounds in all.
func InRounds(to routing.Place, keys [][]byte, batchSize, maxRounds int, step func(batch [][]byte, again bool) (left [][]byte, err error)) (err error) {
	for batch := range slices.Chunk(keys, batchSize) {
		for round := 0; len(batch) > 0; round++ {
			if round == maxRounds {
				return Blame(to, errors.New("it keeps evicting new keys"))
			}
			if batch, err = step(batch, round > 0); err != nil {
				return err
			}
		}
	}
	return nil
}
