package rollout

import (
	"bytes"
	"context"
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// redisMemory is what INFO says of a server's memory.
type redisMemory struct {
	runID, policy string
	used, limit   int64
	data          float64 // the bytes that one database's keys take
}

func readRedisMemory(ctx context.Context, place routing.Place) (m redisMemory, err error) {
	conn, err := move.Connect(ctx, place)
	if err != nil {
		return m, err
	}
	defer conn.Close()
	reply, err := conn.Command(ctx, "INFO")
	if reply.Err() != nil {
		err = fmt.Errorf("it answered INFO with %.100q", bytes.TrimSpace(reply))
	}
	return redisMemoryIn(reply.Info(), place.Pool.Access.Database), move.Blame(place, err)
}

func redisMemoryIn(info resp.Info, database int) redisMemory {
	var keys, allKeys float64
	for name, value := range info {
		var db, count int
		if _, err := fmt.Sscanf(name+":"+value, "db%d:keys=%d", &db, &count); err == nil {
			if allKeys += float64(count); db == database {
				keys = float64(count)
			}
		}
	}
	data := info.Int("used_memory")
	for _, other := range []string{"used_memory_startup", "mem_clients_normal", "mem_clients_slaves", "mem_replication_backlog", "mem_aof_buffer"} {
		data -= info.Int(other)
	}
	return redisMemory{
		runID: info["run_id"], policy: info["maxmemory_policy"],
		used: info.Int("used_memory") - info.Int("mem_not_counted_for_evict"), limit: info.Int("maxmemory"),
		data: float64(max(data, 0)) * keys / max(allKeys, 1),
	}
}

func (m redisMemory) checkFit(place routing.Place, need int64) error {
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
