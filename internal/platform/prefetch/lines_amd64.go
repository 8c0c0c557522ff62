package prefetch

// lines fetches each cache line of a range. Go has no way to say so but assembly.
func lines(start, size uintptr)
