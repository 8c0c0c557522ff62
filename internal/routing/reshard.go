package routing

import (
	"cmp"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/yamlfile"
)

// Reshard says how a pool takes in the keys that an edit hands to its servers.
type Reshard struct {
	Mode   ReshardMode // empty leaves it to the fleet
	Strays Strays
	Rate   int // keys that a sweep moves or deletes in a second
}

// ReshardMode says whether keys follow a change of placement.
type ReshardMode string

const (
	// ReshardMove brings keys to their new server while traffic flows.
	ReshardMove ReshardMode = "move"
	// ReshardSwap switches at once. Moved keys start cold, and nothing is deleted.
	ReshardSwap ReshardMode = "swap"
)

// Strays says what to do about keys that a server holds before it owns them.
type Strays string

const (
	// StraysRefuse rejects the edit.
	StraysRefuse Strays = "refuse"
	// StraysDelete deletes them.
	StraysDelete Strays = "delete"
)

func (p poolSpec) reshard() Reshard {
	strays := StraysRefuse
	if p.Protocol == protocol.Memcached {
		strays = StraysDelete
	}
	return Reshard{Mode: p.Reshard, Strays: cmp.Or(p.Strays, strays), Rate: p.ReshardRate}
}

func (s serverSpec) migrateAddress(speaks protocol.Name, at yamlfile.Position) (string, error) {
	switch {
	case s.MigrateAddress == "":
		return s.Address, nil
	case speaks != protocol.Redis:
		return "", at.Errorf("only Redis servers send keys to each other")
	case strings.HasPrefix(s.MigrateAddress, "unix:"):
		return "", at.Errorf("must be host:port, since Redis migrates keys over TCP only")
	}
	if err := CheckDialAddress(s.MigrateAddress); err != nil {
		return "", at.Errorf("%v", err)
	}
	return s.MigrateAddress, nil
}
