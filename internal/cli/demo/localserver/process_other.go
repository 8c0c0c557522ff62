//go:build !linux

package localserver

import "syscall"

// With no parent-death signal, the child stays in the parent's process group
// so that Ctrl-C ends both.
func childAttributes() *syscall.SysProcAttr { return nil }

// awaitFrozen cannot wait here: it takes waitid to do so without reaping.
func awaitFrozen(int) error { return nil }
