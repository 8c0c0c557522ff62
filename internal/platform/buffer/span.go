package buffer

// Span is a FIFO of bytes kept in one piece, for input that a parser has yet
// to accept. It grows as data arrives, never on the strength of a declared size.
type Span struct {
	arena *Arena
	chunk *chunk
}

// NewSpan returns an empty span that draws on the arena.
func (a *Arena) NewSpan() Span { return Span{arena: a} }

// Bytes returns the contents, valid until the span next changes.
func (s *Span) Bytes() []byte {
	if s.chunk == nil {
		return nil
	}
	return s.chunk.unread()
}

// Len is the number of bytes held.
func (s *Span) Len() int { return len(s.Bytes()) }

// Append copies p to the end of the span.
func (s *Span) Append(p []byte) {
	if len(p) == 0 {
		return
	}
	if c := s.chunk; c == nil || cap(c.data)-len(c.data) < len(p) {
		held := s.Bytes()
		grown := s.arena.take(len(held) + max(len(held)/2, len(p)))
		grown.data = append(grown.data, held...)
		s.Reset()
		s.chunk = grown
	}
	s.chunk.data = append(s.chunk.data, p...)
}

// Discard drops the first n bytes.
func (s *Span) Discard(n int) {
	if n == s.Len() {
		s.Reset()
		return
	}
	c := s.chunk
	c.start += n
	// The first bytes of the next request must not pin the room a huge one took.
	if rest := c.unread(); n > 0 && c.class == oversize && len(rest) < cap(c.data)/4 {
		s.Reset()
		s.Append(rest)
	}
}

// Reset empties the span.
func (s *Span) Reset() {
	if s.chunk != nil {
		s.arena.give(s.chunk)
		s.chunk = nil
	}
}
