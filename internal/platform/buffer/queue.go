package buffer

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/platform/prefetch"
)

const (
	// maxQueueChunk keeps the slack at the end of a long queue small.
	maxQueueChunk = 32 << 10
	// minSplice is the size from which relinking a chunk beats copying it.
	minSplice = 2 << 10
)

// Queue is a FIFO of bytes that grows without copying what it already holds.
type Queue struct {
	arena      *Arena
	head, tail *chunk
	length     int
	minChunk   int
}

// NewQueue returns an empty queue that draws on the arena.
func (a *Arena) NewQueue() Queue { return Queue{arena: a} }

// NewSendQueue returns a queue with room for a whole pipeline in one chunk, which
// the kernel takes faster than several.
func (a *Arena) NewSendQueue() Queue { return Queue{arena: a, minChunk: chunkSizes[1]} }

// Len is the number of bytes queued.
func (q *Queue) Len() int { return q.length }

// Prefetch hints that the front of the queue is about to be read.
func (q *Queue) Prefetch() { prefetch.Front(q.head, chunkFront) }

// Append copies p to the end of the queue.
func (q *Queue) Append(p []byte) {
	q.length += len(p)
	if c := q.tail; c != nil && len(p) <= cap(c.data)-len(c.data) {
		c.data = append(c.data, p...)
		return
	}
	for len(p) > 0 {
		c := q.tail
		if c == nil || len(c.data) == cap(c.data) {
			c = q.arena.take(min(max(q.length, q.minChunk), maxQueueChunk))
			q.link(c)
		}
		used := len(c.data)
		n := copy(c.data[used:cap(c.data)], p)
		c.data, p = c.data[:used+n], p[n:]
	}
}

// Move takes the first n bytes of from and puts them at the end of q.
func (q *Queue) Move(from *Queue, n int) {
	for n > 0 {
		c := from.head
		piece := c.unread()
		if n < len(piece) {
			q.Append(piece[:n])
			c.start += n
			from.length -= n
			return
		}
		from.unlinkHead()
		from.length -= len(piece)
		n -= len(piece)
		if len(piece) >= minSplice && len(piece) >= cap(c.data)/2 {
			q.link(c)
			q.length += len(piece)
		} else {
			q.Append(piece)
			from.arena.give(c)
		}
	}
}

// Discard drops the first n bytes.
func (q *Queue) Discard(n int) {
	q.length -= n
	for n > 0 {
		c := q.head
		if n < len(c.data)-c.start {
			c.start += n
			return
		}
		n -= len(c.data) - c.start
		q.unlinkHead()
		q.arena.give(c)
	}
}

// Reset empties the queue.
func (q *Queue) Reset() { q.Discard(q.length) }

// Peek fills pieces with the front of the queue, and returns those it used.
// They are valid until the queue next changes.
func (q *Queue) Peek(pieces [][]byte) [][]byte {
	n := 0
	for c := q.head; c != nil && n < len(pieces); c = c.next {
		pieces[n] = c.unread()
		n++
	}
	return pieces[:n]
}

// Front returns the first n bytes, of which there must be at least one, in one piece. It
// uses *spare if they lie in several. They are valid until the queue next changes.
func (q *Queue) Front(n int, spare *[]byte) []byte {
	if first := q.head.unread(); n <= len(first) {
		return first[:n]
	}
	joined := slices.Grow((*spare)[:0], n)
	for c := q.head; len(joined) < n; c = c.next {
		piece := c.unread()
		joined = append(joined, piece[:min(len(piece), n-len(joined))]...)
	}
	*spare = joined
	return joined
}

// AppendTo appends the whole queue to dst, consuming nothing.
func (q *Queue) AppendTo(dst []byte) []byte {
	for c := q.head; c != nil; c = c.next {
		dst = append(dst, c.unread()...)
	}
	return dst
}

func (q *Queue) link(c *chunk) {
	if q.tail == nil {
		q.head = c
	} else {
		q.tail.next = c
	}
	q.tail = c
}

func (q *Queue) unlinkHead() {
	c := q.head
	q.head, c.next = c.next, nil
	if q.head == nil {
		q.tail = nil
	}
}
