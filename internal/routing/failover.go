package routing

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// OnReadError says what a client gets for a read that its server failed.
type OnReadError string

// The choices. A failed write is always an error.
const (
	ReadErrorFail OnReadError = "error"
	ReadErrorMiss OnReadError = "miss"
)

// OnLostTrack says what becomes of a server when some of the keys that were
// written in its absence are unknown.
type OnLostTrack string

// The choices.
const (
	LostTrackHold  OnLostTrack = "hold"
	LostTrackFlush OnLostTrack = "flush"
)

// failoverNext has the pool's other servers stand in.
const failoverNext = "next"

// Failover says where the keys of a server that is down go.
type Failover struct {
	Pool        *Pool // of the stand-ins; for "next", the failing server's own
	TTL         time.Duration
	OnLostTrack OnLostTrack
	MaxOut      int // servers that may be out at once
	MaxKeys     int // that one proxy remembers for one server
}

type failoverSpec struct {
	To          string        `yaml:"to" required:"true"`
	TTL         time.Duration `yaml:"ttl" default:"10s" min:"1s" max:"24h"`
	OnLostTrack OnLostTrack   `yaml:"on_lost_track" default:"hold" oneof:"hold flush"`
	MaxOut      string        `yaml:"max_out" default:"50%"`
	MaxKeys     int           `yaml:"max_keys" default:"1000000" min:"1" max:"100000000"`
}

// linkFailover runs once every pool of the table exists.
func (t *Table) linkFailover(pool *Pool, spec *failoverSpec, at yamlfile.Position) error {
	if spec == nil {
		return nil
	}
	to, standIns := at.Key("to"), t.Pool(spec.To)
	next := strings.EqualFold(spec.To, failoverNext)
	switch {
	case standIns != nil && standIns.Managed():
		return to.Errorf("a Cluster or Sentinel pool cannot stand in")
	case next && standIns != nil:
		return to.Errorf("%q names both a pool and the next server; rename the pool", spec.To)
	case next && len(pool.Servers) == 1:
		return to.Errorf("the pool has one server, so there is no next one; name a pool")
	case next:
		standIns = pool
	case standIns == pool:
		return to.Errorf("to use the pool's own servers, write %q", failoverNext)
	default:
		if _, err := t.peerOf(pool, spec.To, to, failoverNext); err != nil {
			return err
		}
	}
	percent, err := parseShare(spec.MaxOut, at.Key("max_out"))
	if err != nil {
		return err
	}
	pool.Failover = &Failover{
		Pool: standIns, TTL: spec.TTL, OnLostTrack: spec.OnLostTrack, MaxKeys: spec.MaxKeys,
		MaxOut: max(1, int(percent*float64(len(pool.Servers))/100)),
	}
	return nil
}

// StandIns shares a failed server's keys among others by weight, so that no one
// server inherits its whole load.
type StandIns struct {
	tag     placement.Tag
	buckets placement.Buckets
}

// StandIns returns the servers of p.Failover.Pool but those named, or nil if
// that leaves none.
func (p *Pool) StandIns(skip []string) *StandIns {
	var s *StandIns
	for index, server := range p.Failover.Pool.Servers {
		if !slices.Contains(skip, server.Name) {
			s = cmp.Or(s, &StandIns{tag: p.Tag})
			s.buckets.Add(index, server.Weight)
		}
	}
	return s
}

// SameStandIns reports whether two pools that fail over, each leaving out some
// servers, divert every key to the same store.
func SameStandIns(a *Pool, skipA []string, b *Pool, skipB []string) bool {
	x, y := cmp.Or(a.StandIns(skipA), &StandIns{}), cmp.Or(b.StandIns(skipB), &StandIns{})
	sameStore := func(i, j int) bool { return a.Failover.Pool.ServerID(i) == b.Failover.Pool.ServerID(j) }
	return a.Tag == b.Tag && x.buckets.Equal(&y.buckets, sameStore)
}

// Place returns an index in the stand-in pool's Servers. Keys that the failed
// pool's hash tag keeps together stay together.
func (s *StandIns) Place(key []byte) int { return s.buckets.Pick(s.tag.Hash(key)) }
