package routing

import (
	"cmp"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	maxPinned = 256
	// MaxHotKeySize is the longest key, in bytes, that can be found hot or pinned.
	MaxHotKeySize = 1024
)

// HotKeyMode says what a pool does about hot keys.
type HotKeyMode string

// The modes. With none set, a fleet copies and a proxy on a routing file detects,
// since other proxies may be writing the same servers unknown to it.
const (
	HotKeysDefault HotKeyMode = ""
	HotKeysCopy    HotKeyMode = "copy"
	HotKeysDetect  HotKeyMode = "detect"
	HotKeysOff     HotKeyMode = "off"
)

// HotKeys is a pool's policy for keys that draw much of its load.
type HotKeys struct {
	Mode    HotKeyMode    `yaml:"mode" oneof:"copy detect off"`
	MinRate int           `yaml:"min_rate" default:"1000" min:"1"`
	CopyTTL time.Duration `yaml:"copy_ttl" default:"2s" min:"100ms" max:"1h"`
	Pinned  []string      `yaml:"pinned"`
}

// NearCache keeps hot keys in each proxy's memory.
type NearCache struct {
	TTL     time.Duration `yaml:"ttl" default:"1s" min:"1ms" max:"1h"`
	MaxSize int           `yaml:"max_size" default:"64MiB" min:"1KiB" unit:"bytes"`
}

// Stampede keeps many clients from recomputing one value at once, and a slow one
// from storing an old value. A zero field is off.
type Stampede struct {
	Lease     time.Duration
	Fence     time.Duration // for how long after its miss a set is checked
	TTLJitter float64       // the largest share by which a TTL is shortened
}

type stampedeSpec struct {
	Lease     time.Duration `yaml:"lease" min:"1ms" max:"1m"`
	Fence     time.Duration `yaml:"fence" min:"10ms" max:"1m"`
	TTLJitter string        `yaml:"ttl_jitter"`
}

// ScriptTag returns what a key has in common with those that a script may use
// beside it: its hash tag, by Redis's braces if the pool has none, or else all of it.
func (p *Pool) ScriptTag(key []byte) []byte { return cmp.Or(p.Tag, "{}").Of(key) }

func (p *Pool) setHotKeyPolicy(spec poolSpec, at yamlfile.Position) error {
	p.HotKeys, p.NearCache, p.Stampede.Lease = spec.HotKeys, spec.NearCache, spec.Stampede.Lease
	p.Stampede.Fence = spec.Stampede.Fence
	p.MinRateSet = at.Key("hot_keys").Key("min_rate").Present()
	pinned := at.Key("hot_keys").Key("pinned")
	if len(p.HotKeys.Pinned) > maxPinned {
		return pinned.Errorf("at most %d keys can be pinned, not %d", maxPinned, len(p.HotKeys.Pinned))
	}
	for i, key := range p.HotKeys.Pinned {
		if len(key) > MaxHotKeySize || protocol.IsReserved([]byte(key)) {
			return pinned.Index(i).Errorf("a pinned key has at most %d bytes, and does not start with %s", MaxHotKeySize, protocol.ReservedPrefix)
		}
	}
	if p.NearCache != nil && p.HotKeys.Mode == HotKeysOff {
		return at.Key("near_cache").Errorf("holds hot keys only, so it needs hot_keys.mode copy or detect")
	}
	if jitter := spec.Stampede.TTLJitter; jitter != "" {
		percent, ok := parsePercent(jitter)
		if inRange := percent >= 0 && percent < 100; !ok || !inRange {
			return at.Key("stampede").Key("ttl_jitter").Errorf("must be a percentage below 100, such as 10%%, not %.32q", jitter)
		}
		p.Stampede.TTLJitter = percent / 100
	}
	return nil
}
