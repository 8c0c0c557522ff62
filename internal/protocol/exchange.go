package protocol

// Shape tells a reply scanner what to expect.
type Shape uint8

const (
	// Single is one RESP value, or one memcached status line.
	Single Shape = iota
	// Items is a RESP array with one element a key.
	Items
	// NamedItems is memcached's VALUE blocks, which leave out misses, then END.
	NamedItems
	// Meta is the reply to a memcached meta command: a line, and after VA a value.
	Meta
	// Unasked is one RESP value that nothing asked for, which may be a push.
	Unasked
	// Statistics is memcached's STAT lines, then END.
	Statistics
	// Pong is the reply to a heartbeat: one RESP value, or memcached's VERSION line.
	Pong
)

// Exchange follows one reply from a backend: what is expected, how far the
// scan has come, and what it found. It is reused, so its slices keep their
// capacity.
type Exchange struct {
	Shape  Shape
	Failed bool // the reply is an error, and has no items
	Keys   int  // keys asked for; Items and NamedItems only

	Progress ScanState

	Hits   int   // values found
	Misses int   // keys or fields not found
	Count  int64 // the value of an integer reply

	// The rest is left untouched from one Single to the next.
	Head  int    // bytes before the first item
	Sizes []int  // bytes of each key's item; zero for a miss that is left out
	Names []byte // the keys asked for, each followed by a space; NamedItems only
}

// ScanState is a scanner's place in an unfinished reply.
type ScanState struct {
	Started bool
	InLine  bool // inside a RESP status or error line, which may be of any length
	Payload int  // bytes of the current value, with its terminator, still to come
	Values  int  // RESP values still to come
	Name    int  // offset in Names of the first key not yet answered
}

// SkipPayload passes over what in has of the current value, and reports whether
// its terminator, as far as that has come, is CRLF.
func (p *ScanState) SkipPayload(in []byte) (n int, ok bool) {
	left := p.Payload
	n = min(left, len(in))
	if left >= 2 && n >= left-1 && in[left-2] != '\r' || n == left && in[left-1] != '\n' {
		return 0, false
	}
	p.Payload -= n
	return n, true
}

// Expect readies the exchange for a reply of the given shape.
func (x *Exchange) Expect(shape Shape) {
	if x.Shape != Single {
		x.Head, x.Sizes, x.Names = 0, x.Sizes[:0], x.Names[:0]
	}
	x.Shape, x.Failed, x.Keys, x.Progress, x.Hits, x.Misses, x.Count = shape, false, 0, ScanState{}, 0, 0, 0
}

// AddKey notes the next key that the request asks for.
func (x *Exchange) AddKey(key []byte) {
	x.Keys++
	if x.Shape == NamedItems {
		x.Names = append(append(x.Names, key...), ' ')
	}
}

// Missed reports whether an item of a whole reply has no value. RESP's nulls are shorter
// than its empty string.
func (x *Exchange) Missed(item int) bool { return x.Sizes[item] < len("$0\r\n\r\n") }

// Usual reports whether the reply is one that a Terse command leaves out.
func (x *Exchange) Usual(command *Command) bool {
	if command.Is(Lookup) {
		return x.Misses > 0
	}
	return x.Hits > 0
}

// Restart forgets what was scanned, and expects the same reply from its start.
func (x *Exchange) Restart() {
	*x = Exchange{Shape: x.Shape, Keys: x.Keys, Names: x.Names, Sizes: x.Sizes[:0]}
}

// Neither protocol says which request a reply answers. So each batch of requests
// on a shared connection ends with a mark: a request with no effect, whose answer
// is known beforehand and differs from that of the mark before. If it comes in its
// place, the batch drew as many replies as it had requests.

// MarkAnswer is what stands where a mark's answer should.
type MarkAnswer uint8

const (
	// MarkMissing is some other reply.
	MarkMissing MarkAnswer = iota
	// MarkUnfinished needs more input.
	MarkUnfinished
	// MarkEchoed is the answer to this very mark.
	MarkEchoed
	// MarkUnnumbered is how a server that never echoes answers every mark.
	MarkUnnumbered
	// MarkRefused is an error with which a server turns marks down.
	MarkRefused
)
