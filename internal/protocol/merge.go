package protocol

// A MergeKind is what a request does to its one key, if several such can be made one.
type MergeKind uint8

const (
	// Unmergeable must reach the server as it is.
	Unmergeable MergeKind = iota
	// Fetches reads the whole value, so the write before it says what it finds.
	Fetches
	// Inspects reads what only the server knows, such as a CAS token. All such requests
	// for one key draw the same reply.
	Inspects
	// Replaces stores a value that has not expired, whatever was there. It leaves nothing
	// of the old value, its TTL included.
	Replaces
	// Removes deletes the key, and says whether it was there.
	Removes
	// Counts adds to a number.
	Counts
)

// MaxMerged is how many requests can be made one. With deltas under maxDelta, their
// sum cannot overflow.
const (
	MaxMerged = 1 << 10
	maxDelta  = 1 << 52
)

// IsSummable reports whether a request that Counts by delta may be merged.
func IsSummable(delta int64) bool { return -maxDelta < delta && delta < maxDelta }

// A Change describes a request that can be merged. Field is borrowed from it.
type Change struct {
	Kind MergeKind
	// Form tells apart the ways in which one protocol words a kind's replies.
	Form uint8
	// Retries says that a request which Counts may fare better alone than in a sum.
	Retries bool
	InField bool // it Counts in one of a hash's fields
	Field   []byte
	Delta   int64
	// The value of a request that Replaces is Wire[From:To], with what frames it in a reply.
	From, To int
	Flags    uint32
}

// A Merger is one protocol's part in making several requests one. It has no state.
type Merger interface {
	// Describe takes a forwarded request with one key. hidden says that its client sees
	// no reply to a write that succeeds.
	Describe(req *Request, hidden bool) Change

	// AppendSum appends a request with a Single reply that does like, but by sum.
	AppendSum(dst, key []byte, like *Change, sum int64) []byte
	// Total reads that reply, and reports false if it is no number. It wraps as a uint64.
	Total(reply []byte) (uint64, bool)

	// Each of these gives a reply, in *room or else in memory that it was given or owns.
	Counted(room *[]byte, change *Change, total uint64) []byte
	Replaced(change *Change) []byte
	Removed(found bool) []byte
	Fetched(room *[]byte, key, wire []byte, replacement *Change) []byte
	Missed(resp3 bool) []byte
	// FetchedTotal is only for Semantics.FetchesTotals.
	FetchedTotal(room *[]byte, total uint64) []byte

	Semantics() Semantics
	// Probes find out whether a server's clients could tell merged writes from separate
	// ones. Each is for when the server refuses those before it.
	Probes() [][]Probe
}

// Semantics are where the servers of two protocols differ.
type Semantics struct {
	// FetchesTotals: a number's reply is all that a request which Fetches would find.
	FetchesTotals bool
	// RefusalRemoves: a value that the server cannot store takes the old one with it.
	// The reply then starts with one of Refusals. After any other error, the old one may be there.
	RefusalRemoves bool
	Refusals       []string
	// Reconfigures: the answers to Probes may change while the server runs.
	Reconfigures bool
}

// A Probe is a request with no effect.
type Probe struct {
	Wire  []byte
	Shape Shape
	// Largest reads the size of the largest request that may be merged, or zero for none.
	Largest func(reply []byte) int
}
