package plan

import (
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A Reshard is a move of keys from one table to the next.
type Reshard struct {
	// From and To are the revisions of the two documents.
	From int64 `json:"from_revision"`
	To   int64 `json:"to_revision"`
	// Other is the one of them that is not in force.
	Other Document `json:"other,omitzero"`
	// Homes are the pools that listeners led to when the reshard began.
	Homes []string `json:"homes"`
	// Alone is part of format 1, and means nothing now.
	Alone bool `json:"alone,omitempty"`
	// Level is that of the leader that began the reshard.
	Level int `json:"level,omitempty"`

	// Phases lists those that this reshard needs, in order.
	Phases []Phase `json:"phases"`
	Phase  Phase   `json:"phase"`
	// Since is when the phase began, by the leader's clock.
	Since time.Time `json:"since"`
	// Sweep is the phase's work on the servers, while there is any.
	Sweep Assignment `json:"sweep,omitzero"`
	// Swept is set when only the hold and the switch of tables are left of the
	// work under the old table. The sweep goes on until the switch.
	Swept bool `json:"swept,omitempty"`
	// HoldID is set in a hold that every proxy has drained, and is unique to it. It
	// asks the sweep for its last copies.
	HoldID string `json:"seal,omitempty"`
	// HoldLimit is how long a hold may last with those.
	HoldLimit time.Duration `json:"hold_limit,omitempty"`
	// HoldBarrier is how long its barrier may take, in a fleet too large for the usual limit.
	HoldBarrier time.Duration `json:"hold_barrier,omitempty"`
	// LiftedHolds counts the holds that were lifted, and Overruns those of them that
	// the last copies did not fit in.
	LiftedHolds int `json:"setbacks,omitempty"`
	Overruns    int `json:"overruns,omitempty"`
	// Frozen has the hash tags whose writes are held ahead of the hold, so that a
	// large key can be copied.
	Frozen      []TagDigest `json:"frozen,omitempty"`
	FrozenSince time.Time   `json:"frozen_since,omitzero"`

	// Poll asks every proxy about the sources that the sweep takes for dead.
	Poll Poll `json:"poll,omitzero"`
	// FormerSweepers has the members that lost a sweep because others reached its servers.
	FormerSweepers []string `json:"relieved,omitempty"`
	// Abandoned has the addresses of the sources that are not swept.
	Abandoned []string `json:"abandoned,omitempty"`
	// Revived has those that came back before the switch, which each may do once.
	Revived []string `json:"revived,omitempty"`
	// Out has the servers that are left alone because they are out of service: those of
	// replicated pools, and sources whose address another has too, so that it cannot stand for them.
	Out []routing.ServerID `json:"out,omitempty"`
	// Abandoning is only set in PhaseMoving, for those about to be abandoned.
	Abandoning []string `json:"abandoning,omitempty"`
	// GivenUp abandons every source after the switch, on the operator's order.
	GivenUp bool `json:"given_up,omitempty"`
}

// A TagDigest stands for the keys that share a hash tag, or for one that has none.
type TagDigest uint64

// DigestTag returns the digest of a key in a pool. It allocates nothing.
func DigestTag(pool *routing.Pool, key []byte) TagDigest {
	return TagDigest(xxhash.Sum64(pool.ScriptTag(key)))
}

// A Poll asks which of some sources each proxy reaches.
type Poll struct {
	ID        string   `json:"id"`
	Addresses []string `json:"addresses"`
}

// An Assignment gives a sweep to one proxy.
type Assignment struct {
	ID     string `json:"id"` // unique, so that no report is taken for another sweep's
	Member string `json:"member"`
}

// Switched reports whether the new table is in force.
func (r *Reshard) Switched() bool { return r.Phase == PhaseMoving || r.Phase == PhasePurging }

// Coming reports whether the new table is still to be put in force.
func (r *Reshard) Coming() bool { return !r.Switched() && r.Phase != PhaseRetracting }

// Skips reports whether a sweep must leave the source at an address alone.
func (r *Reshard) Skips(address string) bool {
	return r.GivenUp || slices.Contains(r.Abandoned, address) || slices.Contains(r.Abandoning, address)
}

// SkipsSource is Skips for one of the databases at an address.
func (r *Reshard) SkipsSource(node *diff.Node) bool {
	return r.Skips(node.Address) || slices.Contains(r.Out, node.ID)
}

// MovesKeys is false for a reshard that is only retracting, which no request heeds.
func (p *Plan) MovesKeys() bool { return p.Reshard != nil && p.Reshard.Phase != PhaseRetracting }

// AboutToSwitch reports whether only the hold is left before a reshard's new table is in force.
func (p *Plan) AboutToSwitch() bool {
	return p.Reshard != nil && p.Reshard.Swept && !p.Reshard.Switched()
}

// A Phase is a step of a reshard. A barrier follows each. The old table is in
// force up to PhaseHold, and the new one after it.
type Phase string

const (
	// PhaseChecking looks for strays on the destinations.
	PhaseChecking Phase = "checking"
	// PhaseAnnounced has memcached writes also delete at the new owner.
	PhaseAnnounced Phase = "announced"
	// PhaseCopying fills the new owners.
	PhaseCopying Phase = "copying"
	// PhaseHold keeps requests for moving keys waiting.
	PhaseHold Phase = "hold"
	// PhaseMoving is where level 0 moved Redis keys, after the switch. A later
	// proxy cannot route in it.
	PhaseMoving Phase = "moving"
	// PhasePurging deletes what the old owners still hold.
	PhasePurging Phase = "purging"
	// PhaseRetracting ends a reshard that was called off, under the old table. It
	// deletes what was copied to the destinations, which no write reaches now.
	PhaseRetracting Phase = "retracting"
)

// Sweeps reports whether the phase has work to do on the servers.
func (p Phase) Sweeps() bool { return p != PhaseAnnounced && p != PhaseHold }

// ReshardReport is how far one proxy has come with its sweep.
type ReshardReport struct {
	Sweep string `json:"sweep"` // an Assignment's ID
	Done  bool   `json:"done,omitempty"`

	Servers     int   `json:"servers"`
	ServersDone int   `json:"servers_done"`
	Scanned     int64 `json:"keys_scanned"`
	Moved       int64 `json:"keys_moved"`
	Deleted     int64 `json:"keys_deleted"`
	// Expected is about how many keys one pass over the sources scans, or 0 if
	// that is not known.
	Expected int64 `json:"keys_expected,omitempty"`

	// FinishedHold is the HoldID for which the last copies are made. The sweep then changes
	// nothing until a plan has lifted that hold.
	FinishedHold string `json:"sealed,omitempty"`
	// ToFreeze has the tags of large keys that change faster than they are copied.
	ToFreeze []TagDigest `json:"restless,omitempty"`

	// Dead has the addresses of the sources that the sweep has given up on, and
	// Revived those of abandoned ones that answer again.
	Dead    []string `json:"dead,omitempty"`
	Revived []string `json:"revived,omitempty"`
	// Unclean has the servers that a purge or a retraction has given up on.
	Unclean []routing.ServerID `json:"unclean,omitempty"`
	// Poll is the ID of the one that a proxy answers, and Reached the answer.
	Poll    string   `json:"poll,omitempty"`
	Reached []string `json:"reached,omitempty"`
	// Trouble is a failure that the sweep is trying to get past.
	Trouble string `json:"trouble,omitempty"`
	// Refusal says why the edit must be rejected.
	Refusal string `json:"refusal,omitempty"`
}

// Share estimates how much of the sweep is done, from 0 to 1.
func (r ReshardReport) Share() float64 {
	const firstPass = 0.9 // another may follow, to find what it missed
	share := float64(r.ServersDone) / float64(max(r.Servers, 1))
	if r.Expected > 0 {
		share = max(share, firstPass*min(float64(r.Scanned)/float64(r.Expected), 1))
	}
	return share
}

// PlaceholderLife is the longest that a placeholder of a memcached move lasts,
// counted from when it was sent, however late it arrives.
const PlaceholderLife = 4 * time.Second

// A FillFailure says that within PlaceholderLife a proxy failed to fill a moving
// memcached key, and so may have left a placeholder.
type FillFailure struct {
	Cause string `json:"cause"`
	// Final is set once the failures are a reason to reject the edit.
	Final bool `json:"final,omitempty"`
}

// Stability is how long a memcached move has had the same proxies. One that has left
// cannot report its failed fills.
type Stability struct {
	// Fleet is a digest of their IDs.
	Fleet string `json:"fleet"`
	// Changed is set until a barrier has shown that no other proxy is at work.
	Changed bool `json:"changed,omitempty"`
	// Since is when one did, by the leader's clock, or zero if none had to.
	Since time.Time `json:"since,omitzero"`
}
