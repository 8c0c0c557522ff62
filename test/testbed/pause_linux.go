package testbed

import (
	"errors"

	"golang.org/x/sys/unix"
)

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
