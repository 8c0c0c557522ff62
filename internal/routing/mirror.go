package routing

import (
	"math"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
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
func (p *Pool) Mirrors(key []byte) bool { return p.Tag.Hash(key) <= p.Mirror.limit }

// linkMirror runs once every pool of the table has its prefixes.
func (t *Table) linkMirror(pool *Pool, spec *mirrorSpec, at yamlfile.Position) error {
	if spec == nil {
		return nil
	}
	target, err := t.peerOf(pool, spec.To, at.Key("to"))
	if err != nil {
		return err
	}
	for _, reached := range target.Reach() {
		for i, server := range reached.Servers {
			for own := range pool.Servers {
				if (Place{pool, own}).SameServer(Place{reached, i}) && reached.Access.Database == pool.Access.Database {
					return at.Key("to").Errorf("pool %q has server %s too, so writes would run there twice", reached.Name, server.Address)
				}
			}
		}
	}
	percent, err := parseShare(spec.Share, at.Key("share"))
	if err != nil {
		return err
	}
	pool.Mirror = &Mirror{To: target.Name, Reads: spec.Commands != "writes", Writes: spec.Commands != "reads", limit: math.MaxUint64}
	if share := percent / 100; share < 1 {
		pool.Mirror.limit = uint64(share * (1 << 64))
	}
	return nil
}
