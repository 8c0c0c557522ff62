// Package prefetch asks the processor for memory that is about to be used. With
// hundreds of requests in flight, each is out of the cache when its turn comes.
// A prefetch is only a hint: it does not wait, and no address makes it fault.
package prefetch

import "unsafe"

// Front fetches the first size bytes at p, unless p is nil.
func Front[T any](p *T, size uintptr) { Around(p, 0, size) }

// Around also fetches the lead bytes before p.
func Around[T any](p *T, lead, size uintptr) {
	if p != nil {
		lines(uintptr(unsafe.Pointer(p))-lead, lead+size)
	}
}
