package protocol

// A Counting is what a command needs of a counter that is split into parts.
type Counting uint8

const (
	// NeedsWhole is for any command that is not known to do with less.
	NeedsWhole Counting = iota
	// NeedsNothing does the same whatever string the key holds.
	NeedsNothing
	// NeedsSum only reads the value.
	NeedsSum
	// NeedsPart adds to the value, and fails unless that is a number.
	NeedsPart
	// NeedsNumber likewise fails unless it finds a number, but cannot run on a part.
	NeedsNumber
)

// MaxPartStep is the most that one command adds to a part, or takes from it.
const MaxPartStep = 1 << 31

// These stand in a version's place in the names of a split counter's own keys.
const (
	CounterPart = "counter-part"
	CounterGate = "counter-gate"
	CounterLock = "counter-lock"
)

// ServesCounter reports whether key is one of those.
func ServesCounter(key []byte) bool {
	_, version := CutVersion(key)
	return string(version) == CounterPart || string(version) == CounterGate || string(version) == CounterLock
}
