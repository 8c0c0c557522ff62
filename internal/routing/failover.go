package routing

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/yamlfile"
)

// OnReadError says what a client gets for a read that its server failed.
type OnReadError string

// The choices. A failed write is always an error.
const (
	ReadErrorFail OnReadError = "error"
	ReadErrorMiss OnReadError = "miss"
)

// Failover says where the keys of a server that is down go.
type Failover struct {
	To          string        `yaml:"to" required:"true"`
	TTL         time.Duration `yaml:"ttl" default:"10s" min:"1s" max:"24h"`
	OnLostTrack string        `yaml:"on_lost_track" default:"hold" oneof:"hold flush"`
}

// linkFailover runs once every pool of the table exists.
func (t *Table) linkFailover(pool *Pool, at yamlfile.Position) error {
	if f := pool.Failover; f != nil && f.To != "next" && t.Pool(f.To) == nil {
		return at.Key("to").Errorf("there is no pool %q", f.To)
	}
	return nil
}
