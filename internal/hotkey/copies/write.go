package copies

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// write is one attempt to change keys that have copies.
//
//	at the owner ─▶ clearing every copy ─▶ answer
//
// Copies are cleared whatever the owner said, since a command that failed or
// timed out may have changed something all the same.
type write struct {
	*spreader
	keys     []*hotKey
	done     stage.Done
	result   stage.Result
	clearing int
}

func (s *spreader) write(op *stage.Op, done stage.Done) {
	var keys []*hotKey
	for _, name := range op.Keys {
		if key := s.keys.find(name); key != nil && len(key.copies) > 0 && !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	if len(keys) > 0 {
		done = (&write{spreader: s, keys: keys, done: done}).heardOwner
	}
	s.next.Handle(op, done)
}

func (w *write) heardOwner(result stage.Result) {
	w.result = result
	w.result.Reply = bytes.Clone(result.Reply)
	for _, key := range w.keys {
		for _, c := range key.copies {
			w.clearing++
			req := w.dialect.clear(c.name)
			c.host.Send(stage.Client{}, req.wire, req.shape, func(result stage.Result) { w.heardCopy(c.host, result) })
		}
	}
}

// heardCopy lets the write stand even if a copy could not be cleared. This loop
// then reads no copy on that server until that one has expired.
func (w *write) heardCopy(h *host, result stage.Result) {
	w.counters.invalidations++
	if failed(result) {
		w.counters.failedInvalidations++
		h.avoid(w.env.Now() + w.staleness)
	}
	if w.clearing--; w.clearing == 0 {
		w.done(w.result)
	}
}
