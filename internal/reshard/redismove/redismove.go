// Package redismove copies Redis keys while their old server is still their owner.
// Requests take no part, so a script may touch keys that it has not declared.
//
// An attempt
//
//  1. puts a token of its own on each destination, the fence. Every write that it
//     sends is conditional on that, so none of an earlier attempt can come late
//  2. deletes what earlier attempts copied, and makes sure of room
//  3. has each source report the keys that change (tracking.go)
//  4. copies every moving key, and then in rounds those that were reported
//
// A round that begins after the last write leaves both servers equal.
//
// MIGRATE would be shorter, but it blocks its server until the other answers. Two
// servers that trade keys, as after a change of placement, stall each other until
// both time out, and a destination that hangs takes its sources with it.
package redismove

import (
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	fenceKey = protocol.ReservedPrefix + "move:fence"
	// deletionKey is the fence of a batch of deletions outside an attempt.
	deletionKey = protocol.ReservedPrefix + "move:deletion"
	// partKey holds the large key that is on its way.
	partKey = protocol.ReservedPrefix + "move:part"
)

// sizes are in bytes of a server's memory.
type sizes struct {
	// whole is the most that one DUMP or RESTORE is given, since it stalls its server.
	whole int64
	// batch is what keys or pieces that share a round trip add up to.
	batch int64
}

// Mover is a move.Mover with no stage: an Attempt does the copying.
type Mover struct{ sizes sizes }

// New returns the mover for Redis pools.
func New() Mover { return Mover{sizes{whole: 8 << 20, batch: 256 << 10}} }

// Stage implements move.Mover.
func (Mover) Stage(stage.Env, plan.Phase, move.Map, stage.Handler) stage.Stage { return nil }
