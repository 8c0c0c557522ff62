package reshard

import (
	"context"
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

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
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sweep.report.Expected = total
}

func countKeys(ctx context.Context, place routing.Place) (keys int64, known bool) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	conn, err := move.Connect(ctx, place)
	if err != nil {
		return 0, false
	}
	defer conn.Close()
	count := keyCounts[place.Pool.Protocol]
	replies, err := conn.Do(ctx, count.request)
	if err != nil {
		return 0, false
	}
	_, rest, _ := strings.Cut(string(replies[0]), count.prefix)
	_, err = fmt.Sscan(rest, &keys)
	return keys, err == nil
}
