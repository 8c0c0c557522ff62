package localserver

import "syscall"

// The child gets its own process group so that Ctrl-C reaches only the parent,
// which then stops things in order.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
