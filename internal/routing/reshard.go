package routing

// Reshard says how a pool takes in the keys that an edit hands to its servers.
type Reshard struct {
	Mode     ReshardMode // empty takes that of the listener's pool, or else moves
	Strays   Strays      // empty deletes the fleet's own leftovers, and refuses any other
	WhenFull WhenFull
	Rate     int // keys that a sweep moves or deletes in a second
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

// Deletes reports whether strays are deleted, given whether they are the fleet's own.
func (s Strays) Deletes(leftovers bool) bool { return s == StraysDelete || s == "" && leftovers }

// WhenFull says what to do about a server that has no room for the keys it is to get.
type WhenFull string

const (
	// WhenFullRefuse rejects the edit.
	WhenFullRefuse WhenFull = "refuse"
	// WhenFullEvict lets a server that evicts make room, as it would for any write.
	WhenFullEvict WhenFull = "evict"
)
