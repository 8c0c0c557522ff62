package plan

// A Reshard is a move of keys from one table to the next.
type Reshard struct {
	Phase Phase `json:"phase"`
}

// A Phase is a step of a reshard. A barrier follows each. The old table is in
// force up to PhaseHold, and the new one after it.
type Phase string

const (
	// PhaseChecking looks for strays on the destinations.
	PhaseChecking Phase = "checking"
	// PhaseAnnounced has memcached writes also delete at the new owner.
	PhaseAnnounced Phase = "announced"
	// PhaseCopying fills memcached's new owners.
	PhaseCopying Phase = "copying"
	// PhaseHold keeps requests for moving keys waiting.
	PhaseHold Phase = "hold"
	// PhaseMoving migrates Redis keys, on access and by a sweep.
	PhaseMoving Phase = "moving"
	// PhasePurging deletes what memcached's old owners still hold.
	PhasePurging Phase = "purging"
)

// ReshardReport is what one proxy has done for the reshard.
type ReshardReport struct{}
