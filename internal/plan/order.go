package plan

// An Order is an operator's request to the leader. The fleet holds one at a
// time, and the plan says what came of it.
type Order struct {
	ID     string    `json:"id"`
	Kind   OrderKind `json:"kind"`
	Pool   string    `json:"pool,omitempty"`
	Server string    `json:"server,omitempty"`
}

// OrderKind says what an Order asks for.
type OrderKind string

const (
	// OrderRelease readmits a held server with its data as it is.
	OrderRelease OrderKind = "release"
	// OrderFlush empties a held server and readmits it.
	OrderFlush OrderKind = "flush"
	// OrderAbandon gives up the reshard under way.
	OrderAbandon OrderKind = "abandon"
)

// A Receipt is the leader's answer to the newest order.
type Receipt struct {
	ID      string `json:"id"`
	Refusal string `json:"refusal,omitempty"` // empty if the order was taken up
}
