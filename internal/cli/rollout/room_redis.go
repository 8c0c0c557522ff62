package rollout

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// maxInfo is far more than a reply to INFO takes.
const maxInfo = 1 << 20

// redisMemory is what INFO says of a server's memory.
type redisMemory struct {
	runID, policy string
	used, limit   int64
	data          float64 // the bytes that one database's keys take
}

func readRedisMemory(ctx context.Context, place routing.Place) (m redisMemory, err error) {
	conn, err := move.Dial(ctx, place)
	if err != nil {
		return m, err
	}
	defer conn.Close()
	defer conn.Watch(ctx)()
	info, err := askInfo(conn)
	return parseInfo(info, place.Pool.Access.Database), move.Blame(place, err)
}

func askInfo(conn io.ReadWriter) (string, error) {
	if _, err := io.WriteString(conn, "*1\r\n$4\r\nINFO\r\n"); err != nil {
		return "", err
	}
	in := bufio.NewReader(conn)
	head, err := in.ReadSlice('\n')
	if err != nil {
		return "", err
	}
	var size uint
	if _, err := fmt.Sscanf(string(head), "$%d", &size); err != nil || size > maxInfo {
		return "", fmt.Errorf("it answered INFO with %.100q", strings.TrimSpace(string(head)))
	}
	info := make([]byte, size)
	_, err = io.ReadFull(in, info)
	return string(info), err
}

func parseInfo(info string, database int) redisMemory {
	fields := map[string]string{}
	var keys, allKeys float64
	for line := range strings.Lines(info) {
		var db, count int
		if _, err := fmt.Sscanf(line, "db%d:keys=%d", &db, &count); err == nil {
			if allKeys += float64(count); db == database {
				keys = float64(count)
			}
		}
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		fields[name] = value
	}
	number := func(name string) int64 {
		n, _ := strconv.ParseInt(fields[name], 10, 64) // a field that this version lacks counts for nothing
		return n
	}
	data := number("used_memory")
	for _, other := range []string{"used_memory_startup", "mem_clients_normal", "mem_clients_slaves", "mem_replication_backlog", "mem_aof_buffer"} {
		data -= number(other)
	}
	return redisMemory{
		runID: fields["run_id"], policy: fields["maxmemory_policy"],
		used: number("used_memory") - number("mem_not_counted_for_evict"), limit: number("maxmemory"),
		data: float64(max(data, 0)) * keys / max(allKeys, 1),
	}
}

func (m redisMemory) obstacle(place routing.Place, need int64) error {
	free, evicts := max(m.limit-m.used, 0), m.policy != "noeviction"
	if m.limit == 0 || need <= free || evicts && place.Pool.Reshard.WhenFull == routing.WhenFullEvict {
		return nil
	}
	advice := "raise its maxmemory"
	if evicts {
		advice += ", or set when_full: evict on its pool to let it evict"
	}
	return fmt.Errorf("%s has no room: its new keys need about %s of memory, and it has %s free under %s; %s",
		place, humanize.IBytes(uint64(need)), humanize.IBytes(uint64(free)), m.policy, advice)
}
