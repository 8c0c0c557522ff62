package plan

import "github.com/cacheproxy/cacheproxy/internal/routing"

// Resolved is the record of the servers that the leader has taken from DNS. It is
// apart from the operator's document, so that neither can overwrite the other.
type Resolved struct {
	Pools routing.Discovered `json:"pools"`
}

// A DiscoveryReport is what the leader says of a pool that uses discovery.
type DiscoveryReport struct {
	Pool string `json:"pool"`
	// Problem says why the pool does not follow DNS. It is empty if it does.
	Problem string `json:"problem,omitempty"`
	// Held names the answer that waits for an operator, if one does.
	Held string `json:"held,omitempty"`
}
