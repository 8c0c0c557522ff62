package localserver

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// The child gets its own process group so that Ctrl-C reaches only the parent,
// which then stops things in order.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

// awaitFrozen waits for SIGSTOP to reach every thread; until then the server
// could still answer a request.
func awaitFrozen(pid int) error {
	for {
		var info unix.Siginfo
		err := unix.Waitid(unix.P_PID, pid, &info, unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
