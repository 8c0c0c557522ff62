// Package history records what clients did and saw, and checks it against the
// fleet's promise: a read that starts after a write or delete was acknowledged
// never returns the older value.
//
// The promise is weaker than linearizability, because two reads that overlap
// one unacknowledged write may see new, then old. A linearizability checker
// would need a model that hides this, and searches in exponential time when many
// failed writes stay open. With unique values each read names its write, so
// Check needs only to sort.
package history

import (
	"fmt"
	"math"
	"time"
)

// Never is the End of something that is not over.
const Never = time.Duration(math.MaxInt64)

// Kind says what an Op is.
type Kind uint8

const (
	// Read returned Value, which is empty for a miss.
	Read Kind = iota
	// Write stored Value, which is not empty and is used by no other write.
	Write
	// Delete removed the key.
	Delete
	// Loss declares a fault that may have removed the key, such as a restart. It
	// explains misses until the next write, and never a stale value.
	Loss
	// Lapse declares a time in which the promise is known not to hold, such as
	// after a copy could not be cleared. Reads that overlap it may be stale.
	Lapse
)

// An Op is one thing that happened to one key, which begins absent. Times are on
// one clock, and equal times count as overlapping.
type Op struct {
	Kind       Kind
	Key, Value string
	Start, End time.Duration
	// Failed means an error or no answer. A failed read says nothing, and a failed
	// write or delete may take effect at any later time.
	Failed bool
	// Life is zero for a write that does not expire.
	Life Life
	// Via names the proxy or client, for explanations.
	Via string
}

// Life bounds how long a server keeps a value that has a TTL.
type Life struct{ Min, Max time.Duration }

// acknowledged is when the op is known to be over.
func (op *Op) acknowledged() time.Duration {
	if op.Failed {
		return Never
	}
	return op.End
}

func (op *Op) String() string {
	text := fmt.Sprintf("[%v, %v] %s %q", op.Start, op.End, [...]string{"read", "write", "delete", "loss", "lapse"}[op.Kind], op.Key)
	switch {
	case op.Value != "":
		text += fmt.Sprintf(" = %.60q", op.Value)
	case op.Kind == Read:
		text += " missed"
	}
	if op.Via != "" {
		text += " via " + op.Via
	}
	if op.Failed {
		text += " (failed)"
	}
	return text
}

// An Anomaly is a way to break the promise.
type Anomaly string

// The anomalies.
const (
	Stale     Anomaly = "stale read"
	FalseMiss Anomaly = "false miss"
	Expired   Anomaly = "read of an expired value"
	Unwritten Anomaly = "read of a value not yet written to that key"
)

// A Violation is a read that broke the promise, and the ops that prove it.
type Violation struct {
	Anomaly  Anomaly
	Read     *Op
	Evidence []*Op
}

func (v Violation) String() string {
	text := fmt.Sprintf("%s: %v", v.Anomaly, v.Read)
	for _, op := range v.Evidence {
		text += fmt.Sprintf("\n    given %v", op)
	}
	return text
}
