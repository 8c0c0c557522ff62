// Package buffer holds bytes between sockets. Memory comes in recycled chunks,
// so an idle connection holds none, a busy one allocates none, and every byte
// held is counted. Nothing here is safe for concurrent use: each event loop
// has its own Arena.
package buffer

import "github.com/cacheproxy/cacheproxy/internal/platform/prefetch"

// chunkSizes suit a small reply, a pipeline, a large value and a whole read.
var chunkSizes = [...]int{smallSize, 4 << 10, 32 << 10, 128 << 10}

const (
	smallSize = 512
	// chunkFront covers a small chunk's fields and the start of its bytes.
	chunkFront = 192
)

// oversize is the class of chunks too large to be worth recycling.
const oversize = len(chunkSizes)

type chunk struct {
	data  []byte // written so far
	start int    // first byte not yet consumed
	class int
	next  *chunk
}

// newChunk puts a small chunk's bytes right behind it, so that both are fetched together.
func newChunk(size, class int) *chunk {
	if size != smallSize {
		return &chunk{data: make([]byte, 0, size), class: class}
	}
	small := new(struct {
		chunk
		space [smallSize]byte
	})
	small.data = small.space[:0]
	return &small.chunk
}

func (c *chunk) unread() []byte { return c.data[c.start:] }

type freeList struct {
	top    *chunk
	length int
	unused int // the shortest the list has been since the last Trim
}

// Arena hands out chunks and takes them back. Its free lists never outgrow the
// recent peak of use. The zero value is ready.
type Arena struct {
	free    [oversize]freeList
	inUse   int
	spare   int
	dropped int
}

// InUse is the number of bytes in chunks that queues and spans hold.
func (a *Arena) InUse() int { return a.inUse }

// Spare is the number of bytes that a later Trim may give up.
func (a *Arena) Spare() int { return a.spare + a.dropped }

// Trim lets go of the chunks that nobody needed since the last call, and
// returns how many bytes it has left to the garbage collector since then.
func (a *Arena) Trim() (released int) {
	for class := range a.free {
		list := &a.free[class]
		for range list.unused {
			list.top = list.top.next
		}
		released += list.unused * chunkSizes[class]
		list.length -= list.unused
		list.unused = list.length
	}
	a.spare -= released
	released += a.dropped
	a.dropped = 0
	return released
}

func (a *Arena) take(size int) *chunk {
	class := 0
	for class < oversize && chunkSizes[class] < size {
		class++
	}
	if class < oversize {
		size = chunkSizes[class]
	}
	a.inUse += size
	if class == oversize || a.free[class].top == nil {
		return newChunk(size, class)
	}
	list := &a.free[class]
	c := list.top
	list.top, c.next = c.next, nil
	prefetch.Front(list.top, chunkFront)
	list.length--
	list.unused = min(list.unused, list.length)
	a.spare -= size
	return c
}

func (a *Arena) give(c *chunk) {
	size := cap(c.data)
	a.inUse -= size
	if c.class == oversize {
		a.dropped += size
		return
	}
	list := &a.free[c.class]
	c.data, c.start, c.next = c.data[:0], 0, list.top
	list.top = c
	list.length++
	a.spare += size
}
