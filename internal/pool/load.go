package pool

import "time"

const (
	loadHalfLife = 500 * time.Millisecond
	// bytesPerLoad is the size of reply that costs a server about as much as a
	// small request does.
	bytesPerLoad = 4 << 10
)

// load counts recent work. It decays only when read, so keeping it costs one add.
type load struct {
	amount  uint64
	decayed time.Duration // the half-life in which it was last read
}

// Load grows with the requests and reply bytes of the last second or so.
func (b *Backend) Load() uint64 {
	period := b.loop.Now() / loadHalfLife
	b.load.amount >>= period - b.load.decayed
	b.load.decayed = period
	return b.load.amount
}

// Backlog is how many calls wait for a reply, and how many bytes to be written.
func (b *Backend) Backlog() (calls, bytes int) {
	calls, bytes = b.waiting.length, b.unsent.Len()
	if l := b.link; l != nil {
		calls, bytes = calls+l.calls.length+l.abandoned.length, bytes+l.conn.Out.Len()
	}
	return calls, bytes
}
