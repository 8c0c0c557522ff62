package routing

import (
	"math"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/yamlfile"
)

// Mirror sends a share of a pool's keys to a second pool too, to warm or try it.
type Mirror struct {
	To            string
	Reads, Writes bool

	limit uint64 // the highest hash of a mirrored key
}

type mirrorSpec struct {
	To       string `yaml:"to" required:"true"`
	Share    string `yaml:"share" default:"100%"`
	Commands string `yaml:"commands" default:"all" oneof:"all reads writes"`
}

// Mirrors reports whether a key is in the mirrored share. Keys with one hash tag
// are in or out together.
func (p *Pool) Mirrors(key []byte) bool {
	if p.hashTag != "" {
		key = tagged(key, p.hashTag[0], p.hashTag[1])
	}
	// Mixed again, or the share would line up with a placement's own hash.
	return mix(^xxhash.Sum64(key)) <= p.Mirror.limit
}

// linkMirror runs once every pool of the table has its prefixes.
func (t *Table) linkMirror(pool *Pool, spec *mirrorSpec, at yamlfile.Position) error {
	if spec == nil {
		return nil
	}
	target := t.Pool(spec.To)
	switch {
	case target == nil:
		return at.Key("to").Errorf("there is no pool %.64q; the nearest is %q", spec.To, yamlfile.Nearest(spec.To, t.Names()))
	case target.Protocol != pool.Protocol:
		return at.Key("to").Errorf("pool %q speaks %s, not %s", target.Name, target.Protocol, pool.Protocol)
	}
	for _, reached := range target.Reach() {
		for i, server := range reached.Servers {
			for own := range pool.Servers {
				if (Place{pool, own}).sameServer(Place{reached, i}) && reached.Access.Database == pool.Access.Database {
					return at.Key("to").Errorf("pool %q has server %s too, so writes would run there twice", reached.Name, server.Address)
				}
			}
		}
	}
	percent, ok := parsePercent(spec.Share)
	if inRange := percent > 0 && percent <= 100; !ok || !inRange {
		return at.Key("share").Errorf("must be a percentage above 0 and up to 100, such as 10%%, not %.32q", spec.Share)
	}
	pool.Mirror = &Mirror{To: target.Name, Reads: spec.Commands != "writes", Writes: spec.Commands != "reads", limit: math.MaxUint64}
	if share := percent / 100; share < 1 {
		pool.Mirror.limit = uint64(share * (1 << 64))
	}
	return nil
}
