package store

import "errors"

// A Slot is the place for one copy.
type Slot struct {
	Key   []byte
	Field []byte // where a key holds several
}

// A Layout is one way to keep copies on a server.
type Layout interface {
	// Claim puts a placeholder in a vacant slot, and gives the token of what is then
	// there: Claimed, Pending or Found.
	Claim(at Slot) Request
	// Swap gives Stored, or Conflict if the slot no longer has the token.
	Swap(at Slot, token Token, item Item) Request
	// Release empties the slot if it still has the token. It gives Deleted or Conflict.
	Release(at Slot, token Token) Request
}

// A Target is the server that a Fill writes to. A stage.Server is one.
type Target interface {
	Sender
	// Connection changes when Send starts to use a new connection.
	Connection() uint64
}

var errReconnected = errors.New("its connection broke")

// A Fill makes a slot like its source, and never undoes a change made meanwhile:
//
//	claim the slot ─▶ read the source ─▶ swap, if the slot still has the claim's token
//
// A writer changes the source first, and then deletes or fills the slot, either of
// which takes the token away. So a fill that read the source before the write has
// ended before the writer came to the slot, or else does nothing. So does a swap that
// arrives late.
type Fill struct {
	Target Target
	Layout Layout
	Slot   Slot
	// Over is the most that the fill may replace: its own placeholder if Claimed, anyone's
	// if Pending, and an earlier copy too if Found.
	Over Outcome

	// Read asks the source, and calls put once. What is Found is stored. A reply with an
	// Err frees the slot of a placeholder, and any other empties it.
	Read func(put func(source Reply))
	// Done gets the reply to the claim if that ruled the fill out. Otherwise it gets
	// Stored, Deleted, Conflict or Abandoned, or the target's failure.
	Done func(Reply)
}

// Start runs the fill from its first step.
func (f *Fill) Start() { f.Layout.Claim(f.Slot).Run(f.Target, f.Resume) }

// Resume runs it from the reply to a claim, which must have come just now.
func (f *Fill) Resume(claim Reply) {
	if claim.Outcome > f.Over {
		f.Done(claim)
		return
	}
	connection := f.Target.Connection()
	f.Read(func(source Reply) {
		switch {
		case f.Target.Connection() != connection: // a server that restarted may give the same token again
			f.Done(Reply{Outcome: Abandoned, Err: errReconnected})
		case source.Outcome == Found:
			f.Layout.Swap(f.Slot, claim.Token, source.Item).Run(f.Target, f.Done)
		case source.Err == nil || claim.Outcome != Found:
			f.Layout.Release(f.Slot, claim.Token).Run(f.Target, f.Done)
		default:
			f.Done(Reply{Outcome: Abandoned})
		}
	})
}
