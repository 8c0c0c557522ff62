//go:build linux

package main

import "fmt"

// A pattern is a reply in pieces, with a number between each two.
type pattern []string

// match returns the length of the reply at the start of in, or 0 if more must come.
func (p pattern) match(in []byte) (length int, possible bool) {
	for i, piece := range p {
		start := length
		for i > 0 && length < len(in) && '0' <= in[length] && in[length] <= '9' {
			length++
		}
		rest := in[length:]
		switch {
		case i > 0 && length == start && len(rest) > 0:
			return 0, false
		case len(rest) < len(piece):
			return 0, string(rest) == piece[:len(rest)]
		case string(rest[:len(piece)]) != piece:
			return 0, false
		}
		length += len(piece)
	}
	return length, true
}

func (q *query) match(in []byte) (length int, err error) {
	unfinished := false
	for _, p := range q.replies {
		length, possible := p.match(in)
		if length > 0 {
			return length, nil
		}
		unfinished = unfinished || possible
	}
	if !unfinished {
		return 0, fmt.Errorf("wrong reply to %.100q: %.200q", q.request, in)
	}
	return 0, nil
}

// checkQueries is for a batch whose replies depend on what other connections have done.
func (c *client) checkQueries(in []byte) (done bool, err error) {
	if len(c.unmatched) > 0 {
		c.unmatched = append(c.unmatched, in...)
		in = c.unmatched
	}
	for ; c.received < len(c.queries); c.received++ {
		length, err := c.queries[c.received].match(in)
		if length == 0 {
			c.unmatched = append(c.unmatched[:0], in...)
			return false, err
		}
		in = in[length:]
	}
	if c.unmatched = c.unmatched[:0]; len(in) > 0 {
		return false, fmt.Errorf("a reply to no request: %.200q", in)
	}
	return true, nil
}
