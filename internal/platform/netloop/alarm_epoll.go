//go:build linux && !portable

package netloop

import (
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// An alarm ends a parked loop's sleep as an event like any other. A deadline in
// Go's poller would do too, but each wakes three threads where this wakes one.
type alarm struct {
	fd   int // a timerfd; edge-triggered, it is never read
	when time.Duration
}

func newAlarm(epoll int) (alarm, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return alarm{fd: fd}, os.NewSyscallError("timerfd_create", err)
	}
	return alarm{fd: fd, when: forever}, control(epoll, unix.EPOLL_CTL_ADD, fd, inputEvents)
}

// set has the alarm go off once, when the Clock reaches when.
func (a *alarm) set(when time.Duration) {
	if when == a.when {
		return
	}
	var setting unix.ItimerSpec // zero turns it off
	if a.when = when; when != forever {
		setting.Value = unix.NsecToTimespec(max(when-Clock(), 1).Nanoseconds())
	}
	// An ordinary call would wake the runtime's monitor.
	_, _, _ = syscall.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(a.fd), 0, uintptr(unsafe.Pointer(&setting)), 0, 0, 0)
}

func (a *alarm) close() { _ = unix.Close(a.fd) }
