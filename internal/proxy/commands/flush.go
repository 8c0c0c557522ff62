package commands

import (
	"bytes"
	"cmp"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// flushRedis sends FLUSHDB for FLUSHALL too: other databases are not this pool's.
func (c *Client) flushRedis(req *protocol.Request) Outcome {
	options := req.Args[1:]
	if len(options) > 1 || len(options) == 1 && !bytes.EqualFold(options[0], []byte("sync")) && !bytes.EqualFold(options[0], []byte("async")) {
		return c.refuse("ERR syntax error")
	}
	return c.flush(req, bulkArray(append([][]byte{[]byte("FLUSHDB")}, options...)...))
}

// flush is a write to every key:
//
//	at every server ─▶ clearing every hot key ─▶ answer
//
// Servers flush at different moments, so a copy on one that is done may be filled
// from an owner that is not. Hence the second step, whatever came of the first.
//
// The first step is in flight for its plan's barrier, so the fleet gets at most one
// plan further meanwhile. That plan moves and diverts no key yet, and still lists
// every copy that a proxy may read.
func (c *Client) flush(req *protocol.Request, wire []byte) Outcome {
	if !c.Listener().Allows(config.AllowFlush) {
		return c.refusePoolCommand(req, protocol.ClientError, needsPermission(config.AllowFlush))
	}
	why := c.obstacle()
	if c.View().Plan.Reshard != nil {
		why = "a reshard is under way"
	}
	if why != "" {
		return c.refusePoolCommand(req, protocol.ServerError, why)
	}
	servers, quiet := c.distinctPlaces(), req.Quiet
	return c.alone(func() {
		c.broadcast(servers, wire, protocol.Single, func(results []stage.Result) {
			result := *retained(worstOf(results))
			c.clearHotKeys(servers, func(uncleared *pool.Error) {
				if succeeded(result) && uncleared != nil {
					result = stage.Result{Err: uncleared}
				}
				if quiet {
					result = stage.Result{Failed: !succeeded(result)}
				}
				c.finish(result)
			})
		})
	})
}

// clearHotKeys has the stages drop what they keep of the hot keys that the servers
// own, whichever pool those are in.
func (c *Client) clearHotKeys(servers []place, done func(uncleared *pool.Error)) {
	flushed := map[routing.ServerID]bool{}
	for _, at := range servers {
		flushed[at.pool.ServerID(at.index)] = true
	}
	var uncleared *pool.Error
	steps := newCountdown(func() { done(uncleared) })
	view := c.View()
	for _, hot := range view.Plan.HotKeys {
		holder := view.Table.Pool(hot.Pool)
		if holder == nil {
			continue
		}
		owner := holder.Place(hot.Key)
		if wire := emptyWrite(holder, hot.Key); wire != nil && flushed[holder.ServerID(owner)] {
			steps.add()
			c.RunAt(stage.Route{Home: holder, Pool: holder, Owner: owner}, wire, func(result stage.Result) {
				uncleared = cmp.Or(uncleared, result.Err)
				steps.end()
			})
		}
	}
	steps.end()
}

// emptyWrite is a write on a condition that never holds, so it spares a value set
// since the flush. It is nil for a pinned key that no client can name.
func emptyWrite(holder *routing.Pool, key []byte) []byte {
	switch {
	case holder.Protocol == protocol.Redis:
		return bulkArray("PEXPIREAT", string(key), "9223372036854775807", "XX", "LT")
	case memcache.IsNameable(key):
		return memcache.AppendMetaLine(nil, "md", key, " C18446744073709551615")
	}
	return nil
}
