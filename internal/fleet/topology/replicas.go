package topology

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// migrationHold is how long a shard counts as migrating after it last had an open
// slot. It spans the gaps between slots, and the replicas' wait for the news.
const migrationHold = 2 * idleInterval

// replicaChecker decides which replicas are fit to read. Redis reports no lag in
// time, so it is worked out from offsets: a replica is in step if it has all that
// its primary had at some moment within max_lag.
type replicaChecker struct {
	nodes   nodes
	policy  *routing.ReplicaReads // nil if the pool reads no replica
	cluster bool
	history map[string]*shardHistory
}

type shardHistory struct {
	stream  string // the primary's replication ID
	offsets []offsetAt
	fit     map[string]bool // replicas that were in step when the primary last answered

	slotsAskedAt, slotOpenAt time.Time
}

type offsetAt struct {
	offset int64
	at     time.Time
}

// check sets the state of each shard's replicas.
func (c *replicaChecker) check(ctx context.Context, shards []routing.Shard) {
	history := map[string]*shardHistory{}
	for i, shard := range shards {
		if c.policy == nil {
			shards[i].Replicas = nil
		}
		if history[shard.Name] = c.history[shard.Name]; history[shard.Name] == nil {
			history[shard.Name] = &shardHistory{fit: map[string]bool{}}
		}
	}
	c.history = history
	each(len(shards), func(i int) {
		if len(shards[i].Replicas) > 0 {
			c.checkShard(ctx, shards[i], history[shards[i].Name])
		}
	})
}

func (c *replicaChecker) checkShard(ctx context.Context, shard routing.Shard, h *shardHistory) {
	asked := time.Now()
	primary, err := c.nodes.info(ctx, shard.Address)
	primaryUp := err == nil && primary["role"] == "master"
	if primaryUp {
		h.note(primary, asked, c.policy.MaxLag)
		if c.cluster {
			c.noteOpenSlots(ctx, shard.Address, h, asked)
		}
	}
	replicas := make([]resp.Info, len(shard.Replicas))
	each(len(replicas), func(i int) { replicas[i], _ = c.nodes.info(ctx, shard.Replicas[i].Address) })

	fit := map[string]bool{}
	for i, replica := range replicas {
		address, state := shard.Replicas[i].Address, routing.ReplicaUnfit
		offset, err := strconv.ParseInt(replica["slave_repl_offset"], 10, 64)
		following := err == nil && replica["master_replid"] == h.stream && replica["master_sync_in_progress"] == "0"
		switch {
		case h.migrating(): // a replica answers nil, not ASK, for a key that has left
		case following && primaryUp && replica["master_link_status"] == "up" && offset >= h.offsets[0].offset:
			state = routing.ReplicaInStep
		case following && !primaryUp && h.fit[address]:
			state = routing.ReplicaOrphaned
		}
		shard.Replicas[i].State, fit[address] = state, state != routing.ReplicaUnfit
	}
	h.fit = fit
}

// noteOpenSlots asks the primary itself, as no other node knows what it is giving
// away. The reply lists the whole cluster, so it asks at most twice a second.
func (c *replicaChecker) noteOpenSlots(ctx context.Context, primary string, h *shardHistory, now time.Time) {
	if now.Sub(h.slotsAskedAt) < idleInterval/2 {
		return
	}
	reply, err := c.nodes.ask(ctx, primary, "CLUSTER", "NODES")
	if err != nil {
		return
	}
	h.slotsAskedAt = now
	if strings.Contains(reply.Text(), "->-") { // as in [slot->-node]
		h.slotOpenAt = now
	}
}

// migrating goes by the primary's last answer, so it lasts while that is down.
func (h *shardHistory) migrating() bool {
	return !h.slotOpenAt.IsZero() && h.slotsAskedAt.Sub(h.slotOpenAt) < migrationHold
}

// note records the primary's offset, and forgets those older than maxLag.
func (h *shardHistory) note(primary resp.Info, at time.Time, maxLag time.Duration) {
	if stream := primary["master_replid"]; stream != h.stream {
		h.stream, h.offsets = stream, nil
	}
	h.offsets = slices.DeleteFunc(h.offsets, func(o offsetAt) bool { return at.Sub(o.at) > maxLag })
	// Two a second are enough, and bounds the list by max_lag.
	if last := len(h.offsets) - 1; last < 0 || at.Sub(h.offsets[last].at) >= idleInterval/2 {
		h.offsets = append(h.offsets, offsetAt{primary.Int("master_repl_offset"), at})
	}
}
