//go:build linux && !portable

package netloop

import (
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A timerFD ends a parked loop's sleep as an event like any other. A deadline in
// Go's poller would do too, but each wakes three threads where this wakes one.
type timerFD struct {
	fd   int // edge-triggered, it is never read
	when time.Duration
}

func newTimerFD(epoll int) (timerFD, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return timerFD{fd: fd}, os.NewSyscallError("timerfd_create", err)
	}
	return timerFD{fd: fd, when: forever}, control(epoll, unix.EPOLL_CTL_ADD, fd, inputEvents)
}

// set has the timer go off once, when the Clock reaches when.
func (t *timerFD) set(when time.Duration) {
	if when == t.when {
		return
	}
	var setting unix.ItimerSpec // zero turns it off
	if t.when = when; when != forever {
		setting.Value = unix.NsecToTimespec(max(when-Clock(), 1).Nanoseconds())
	}
	// An ordinary call would wake the runtime's monitor.
	_, _, _ = syscall.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(t.fd), 0, uintptr(unsafe.Pointer(&setting)), 0, 0, 0)
}

func (t *timerFD) close() { _ = unix.Close(t.fd) }
