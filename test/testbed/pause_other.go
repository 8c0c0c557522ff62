//go:build !linux

package testbed

// awaitFrozen cannot wait here: it takes waitid to do so without reaping.
func awaitFrozen(int) error { return nil }
