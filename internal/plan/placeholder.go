package plan

import "time"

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
