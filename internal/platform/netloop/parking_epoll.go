//go:build linux && !portable

package netloop

import (
	"errors"
	"os"
	"runtime"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// parking lets a quiet loop sleep in Go's own poller. A goroutine that blocks in
// a system call instead keeps the runtime's monitor thread spinning for 10 ms,
// which costs several times what a request does.
//
// Go's poller watches a second epoll instance, the outer, which holds only the
// loop's. A busy loop disarms that entry, so that its events wake no other thread.
type parking struct {
	epoll, outer int
	file         *os.File // owns outer
	conn         syscall.RawConn
	armed        bool
}

func newParking(epoll int) (*parking, error) {
	outer, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	p := &parking{epoll: epoll, outer: outer}
	err = errors.Join(unix.SetNonblock(outer, true), control(outer, unix.EPOLL_CTL_ADD, epoll, 0))
	p.file = os.NewFile(uintptr(outer), "epoll")
	p.conn, _ = p.file.SyscallConn() // fails only for a nil file
	// A file that Go's poller did not take has no deadlines.
	if err := errors.Join(err, p.file.SetReadDeadline(time.Time{})); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

// park calls found, and again after each event, until it is satisfied.
func (p *parking) park(found func(uintptr) bool) {
	if !p.armed {
		p.armed = true
		_ = control(p.outer, unix.EPOLL_CTL_MOD, p.epoll, unix.EPOLLIN) // needs nothing that can run out
	}
	if p.conn.Read(found) != nil { // interrupted
		_ = p.file.SetReadDeadline(time.Time{})
	}
}

// interrupt ends this park or the next, from any goroutine. Unlike the eventfd it makes
// no system call, and the loop can go on in the caller's thread once the caller waits.
func (p *parking) interrupt() { _ = p.file.SetReadDeadline(processStart) }

// leave is for a loop that is about to keep its thread.
func (p *parking) leave() {
	if !p.armed {
		return
	}
	p.armed = false
	_ = control(p.outer, unix.EPOLL_CTL_MOD, p.epoll, 0)
	// This thread may be the one that served Go's poller, and the monitor may be
	// asleep. Yielding starts another thread; an ordinary call wakes the monitor.
	runtime.Gosched()
	_, _, _ = unix.Syscall(unix.SYS_GETPID, 0, 0, 0)
}

func (p *parking) close() { _ = p.file.Close() }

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
