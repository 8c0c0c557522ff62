//go:build !linux

package localserver

import "syscall"

// With no parent-death signal, the child stays in the parent's process group
// so that Ctrl-C ends both.
func childAttributes() *syscall.SysProcAttr { return nil }
