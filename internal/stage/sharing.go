package stage

// Shareable reports whether a reply that was read for another op may answer this
// one. It may not when the server has to see the request itself, as it does a
// tracked read or a transaction.
func (op *Op) Shareable() bool {
	return op.Client.Private == nil && op.Prelude == 0 && len(op.Keys) == 1
}

// Request tells shareable ops apart: those with the same one draw the same reply.
type Request struct {
	Wire  string
	RESP3 bool
}

// Request copies the op's wire form.
func (op *Op) Request() Request { return Request{string(op.Wire), op.Client.RESP3} }
