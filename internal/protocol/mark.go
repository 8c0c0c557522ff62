package protocol

// Neither protocol says which request a reply answers. So each batch of requests
// on a shared connection ends with a mark: a request with no effect, whose answer
// is known beforehand and differs from that of the mark before. If it comes in its
// place, the batch drew as many replies as it had requests.

// Marker writes and recognises marks, which a connection numbers from zero.
type Marker interface {
	// AppendMark appends the request.
	AppendMark(dst []byte, number uint64) []byte
	// ScanMark reads its answer at the start of in, whole or not at all.
	ScanMark(number uint64, in []byte) (consumed int, answer MarkAnswer)
}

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
