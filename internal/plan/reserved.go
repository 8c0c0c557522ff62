package plan

import (
	"crypto/sha256"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// These name the keys that a plan puts on the servers. They are the same on every
// proxy of a fleet, whatever its release.

// ReservedKey names a key of the proxy's own.
func ReservedKey(kind, name string) string {
	digest := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s%s:%x", protocol.ReservedPrefix, kind, digest[:8])
}

// StampKey names a fleet's stamp.
func StampKey(fleet string) string { return ReservedKey("stamp", fleet) }

// SummaryKey names the summary that the servers of a pool keep. It is not by
// fleet, so a pool that passes to another fleet keeps no outdated one.
func SummaryKey(pool string) string { return ReservedKey("plan", pool) }

// PermanentKeys names what the fleet keeps on a server for good.
func (v *View) PermanentKeys(id routing.ServerID) []string {
	keys := []string{StampKey(v.Plan.Fleet)}
	for _, place := range v.Table.PlacesOf(id) {
		keys = append(keys, SummaryKey(place.Pool.Name))
	}
	return keys
}

// CopyKey names the copies of one promotion of a hot key.
func CopyKey(pool string, key []byte, promotion string) []byte {
	digest := sha256.Sum256(fmt.Appendf(nil, "%x %x %x", pool, key, promotion))
	return fmt.Appendf(nil, "%scopy:%x", protocol.ReservedPrefix, digest[:16])
}

// Locate returns the name of a key's copy and the index of its server, or -1 if
// the pool has no such server.
func (c Copy) Locate(pool *routing.Pool, key []byte) (name []byte, index int) {
	name = CopyKey(pool.Name, key, c.Promotion)
	if c.Tag != "" {
		name = fmt.Appendf(name, "{%s}", c.Tag)
		return name, pool.Place(name)
	}
	return name, pool.ServerNamed(c.Server)
}
