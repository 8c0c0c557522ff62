// Package memcachemove treats a moving key's new owner as a copy of the old one,
// until the table switches.
//
// A fill puts a placeholder on the new owner, then reads the old one, and swaps
// the placeholder for the value only if it is still there. A write runs on the old
// owner, then overwrites the copy with a placeholder of its own, and only then is
// answered; its fill follows. So a fill that read an older value has lost its
// placeholder by then, and always to a later fill, which leaves no key cold.
//
// A proxy that dies in between leaves a placeholder, which a plain get would take
// for an empty value. After the switch, requests therefore remove one before they
// run, until Tidy has removed them all.
package memcachemove

import (
	"fmt"
	"math"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

type mover struct{}

// New returns the mover for memcached pools. It is also a move.Prober and a
// move.Tidier.
func New() move.Mover { return mover{} }

// Stage implements move.Mover.
func (mover) Stage(env stage.Env, phase plan.Phase, moves move.Map, next stage.Handler) stage.Stage {
	switch phase {
	case plan.PhaseAnnounced, plan.PhaseCopying:
		return &mirror{env: env, moves: moves, next: next, refills: phase == plan.PhaseCopying}
	case plan.PhaseMoving, plan.PhasePurging: // an edit may also move Redis keys
		return &filter{moves: moves, next: next}
	default:
		return nil
	}
}

// A placeholder is an empty item with one of these for its flags.
const (
	byWriter = 0xf1ace401
	bySweep  = 0xf1ace402
)

// placeholderTTL, in seconds, is far longer than a fill. It clears up after a
// reshard that was abandoned.
const placeholderTTL = 60

// The requests below each draw one reply of the shape protocol.Meta. With the flag
// u a read is no use of the item, so a sweep leaves the order of eviction alone.

func inspectRequest(key []byte) []byte { return metaLine("mg", key, " c f s u") }
func readRequest(key []byte) []byte    { return metaLine("mg", key, " v f t c") }
func peekRequest(key []byte) []byte    { return metaLine("mg", key, " v f t c u") }
func deleteRequest(key []byte) []byte  { return metaLine("md", key, "") }

func metaLine(name string, key []byte, rest string) []byte {
	return memcache.AppendMetaLine(nil, name, key, rest)
}

// claimRequest puts a placeholder, on a condition given as flags of ms.
func claimRequest(key []byte, by uint32, condition string) []byte {
	return append(metaLine("ms", key, fmt.Sprintf(" 0 c F%d T%d%s", by, placeholderTTL, condition)), crlf...)
}

// releaseRequest removes a placeholder if it is still there.
func releaseRequest(key []byte, token uint64) []byte {
	return metaLine("md", key, fmt.Sprintf(" C%d", token))
}

// swapRequest replaces a placeholder, if it is still there, with what the old
// owner has.
func swapRequest(key []byte, token uint64, item memcache.MetaItem) []byte {
	if !worthCopying(item) {
		return releaseRequest(key, token)
	}
	exptime := max(item.TTL, 0)
	if exptime > memcache.MaxRelativeExptime {
		exptime = min(time.Now().Unix()+exptime, math.MaxInt32)
	}
	wire := metaLine("ms", key, fmt.Sprintf(" %d C%d F%d T%d", len(item.Value), token, item.Flags, exptime))
	return append(append(wire, item.Value...), "\r\n"...)
}

// worthCopying leaves out a client's lease, which would turn into an empty value.
func worthCopying(item memcache.MetaItem) bool {
	return item.Found && !item.Leased && (item.TTL > 0 || item.TTL == -1)
}
