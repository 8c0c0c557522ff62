package reshard

import (
	"context"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// keyCounts has how to ask a server for its number of keys, and how the line
// with the answer starts.
var keyCounts = map[protocol.Name]struct{ request, prefix string }{
	protocol.Redis:     {"DBSIZE\r\n", ":"},
	protocol.Memcached: {"stats\r\n", "STAT curr_items "},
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
	count := keyCounts[place.Pool.Protocol]
	var digits string
	var found bool
	err := ask(ctx, place, count.request, func(line string) bool {
		digits, found = strings.CutPrefix(line, count.prefix)
		return !found && strings.HasPrefix(line, "STAT ")
	})
	if err != nil || !found {
		return 0, false
	}
	keys, err = strconv.ParseInt(digits, 10, 64)
	return keys, err == nil
}
