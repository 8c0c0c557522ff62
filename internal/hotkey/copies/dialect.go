package copies

import (
	"math"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A dialect words the steps of a read or a write in one protocol. The requests
// it returns are valid until it is next called.
//
// A copy holds records. A record is the owner's reply to ownerRead, as it came,
// or else refusal.
type dialect interface {
	// question appends what tells op from other reads that need other records.
	question(dst []byte, op *stage.Op) []byte

	// lookUp asks a copy for its record.
	lookUp(at entry) request
	// claim puts a placeholder where lookUp found the entry vacant.
	claim(at entry) (request, token)
	// found reads the reply to either. It returns a record with held, and the
	// token with claimed if the server chose it.
	found(reply []byte) (finding, []byte, token)
	// swap stores a record if the placeholder with that token is still there.
	swap(at entry, placeholder token, record []byte) request
	// clear removes a copy with all its records and placeholders.
	clear(name []byte) request
	heartbeat() []byte

	// raiseBar stores a bar for so long, unless it is there already.
	raiseBar(name []byte, life time.Duration) request
	askBar(name []byte) request
	// barLeft reads the reply to askBar: at most how long the bar has left, and
	// false only if there surely is none.
	barLeft(reply []byte) (left time.Duration, raised bool)

	// lifeQuery asks the owner how long op's reply stays true without a write. It
	// is nil if the record says so itself.
	lifeQuery(op *stage.Op) []byte
	// life reads that from the reply to lifeQuery, or else from the record.
	life(reply []byte) time.Duration
	// ownerRead asks the owner for op's record. It is nil if op itself does.
	ownerRead(op *stage.Op) []byte
	// undoRead takes back what ownerRead changed at the owner. It is usually nil.
	undoRead(op *stage.Op, record []byte) []byte
	// personal reports whether a reply is for one reader alone.
	personal(reply []byte) bool
	// reply makes op's reply from a record, perhaps in *buffer, or returns nil if
	// the record is damaged or cannot answer op.
	reply(buffer *[]byte, op *stage.Op, record []byte) []byte
}

// entry is the place for one record.
type entry struct {
	name     []byte // of the copy
	question []byte
}

type request struct {
	wire  []byte
	shape protocol.Shape
}

// A token tells one placeholder from all others.
type token uint64

// finding is what a copy has for a question.
type finding uint8

const (
	held     finding = iota // a record
	vacant                  // nothing
	claimed                 // our own new placeholder
	awaited                 // another reader's placeholder
	unusable                // no room, or something unexpected
)

// refusal is stored for a reply that must not be copied, so that every loop of the
// fleet learns it from one look. It is no valid reply in either protocol.
const refusal = "refused"

const forever = time.Duration(math.MaxInt64)

// lifeOf converts a count of units, without overflow.
func lifeOf(count int64, unit time.Duration) time.Duration {
	return time.Duration(min(count, int64(forever/unit))) * unit
}
