package reshard

import (
	"bufio"
	"context"
	"io"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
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
		if job.Task == Copy || job.Task == Migrate || job.Task == Purge {
			keys, known := countKeys(ctx, move.Place(job.Place))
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

func countKeys(ctx context.Context, place move.Place) (keys int64, known bool) {
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	conn, err := move.Dial(ctx, place)
	if err != nil {
		return 0, false
	}
	defer conn.Close()
	defer conn.Watch(ctx)()
	ask := keyCounts[place.Pool.Protocol]
	if _, err := io.WriteString(conn, ask.request); err != nil {
		return 0, false
	}
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		if digits, found := strings.CutPrefix(lines.Text(), ask.prefix); found {
			keys, err := strconv.ParseInt(digits, 10, 64)
			return keys, err == nil
		}
		if !strings.HasPrefix(lines.Text(), "STAT ") {
			break
		}
	}
	return 0, false
}
