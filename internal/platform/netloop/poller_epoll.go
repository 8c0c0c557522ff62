//go:build linux && !portable

package netloop

import (
	"encoding/binary"
	"errors"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	maxEvents   = 512
	longestHold = 10 * time.Millisecond
	inputEvents = unix.EPOLLIN | unix.EPOLLRDHUP | unix.EPOLLET
	endEvents   = unix.EPOLLRDHUP | unix.EPOLLHUP | unix.EPOLLERR
)

type poller struct {
	epoll   int
	waker   int // an eventfd
	timer   timerFD
	sockets []*Socket // by descriptor
	parking *parking
	found   func(uintptr) bool // made once, so that parking allocates nothing
	events  [maxEvents]unix.EpollEvent
	count   int // of events
	vectors [maxPieces]unix.Iovec
}

func newPoller() (*poller, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	p := &poller{epoll: epoll}
	if p.waker, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		_ = unix.Close(epoll)
		return nil, os.NewSyscallError("eventfd", err)
	}
	// Edge-triggered, every write to the eventfd is an event, so it is never read.
	wakerErr := control(epoll, unix.EPOLL_CTL_ADD, p.waker, inputEvents)
	var timerErr error
	p.timer, timerErr = newTimerFD(epoll)
	p.parking, err = newParking(epoll)
	if err := errors.Join(wakerErr, timerErr, err); err != nil {
		p.close()
		return nil, err
	}
	p.found = func(uintptr) bool {
		p.poll(0)
		return p.count > 0
	}
	return p, nil
}

func control(epoll, operation, fd int, events uint32) error {
	event := unix.EpollEvent{Events: events, Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(epoll, operation, fd, &event))
}

func (p *poller) watch(socket *Socket, conn *Conn) error {
	if err := control(p.epoll, unix.EPOLL_CTL_ADD, socket.fd, inputEvents); err != nil {
		return err
	}
	for len(p.sockets) <= socket.fd {
		p.sockets = append(p.sockets, nil)
	}
	p.sockets[socket.fd] = socket
	socket.poller, socket.conn = p, conn
	return nil
}

// wait notifies connections of their events, and reports whether wake was called.
func (p *poller) wait(now, until time.Duration, busy bool) (woken bool) {
	p.collect(now, until, busy)
	for _, event := range p.events[:p.count] {
		if fd := int(event.Fd); fd == p.waker || fd == p.timer.fd {
			woken = woken || fd == p.waker
			continue
		}
		socket := p.sockets[event.Fd]
		if socket == nil {
			continue
		}
		if event.Events&endEvents != 0 {
			socket.ending = true
		}
		socket.conn.notify(event.Events&(unix.EPOLLIN|endEvents) != 0, event.Events&(unix.EPOLLOUT|endEvents) != 0)
	}
	return woken
}

// collect waits for events. A busy loop keeps its processor meanwhile: handing it
// to the Go scheduler and back costs more than a request does. The runtime's
// preemption signal still interrupts that wait.
func (p *poller) collect(now, until time.Duration, busy bool) {
	p.count = 0
	switch {
	case busy:
		p.parking.leave()
		if until == forever || until > now+longestHold {
			until = now + longestHold
		}
		p.poll(max(until-now, 0))
	case until != forever && until <= now:
		p.poll(0)
	default:
		p.timer.set(until)
		p.parking.park(p.found)
	}
}

func (p *poller) poll(timeout time.Duration) {
	milliseconds := (timeout + time.Millisecond - 1) / time.Millisecond
	count, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll),
		uintptr(unsafe.Pointer(&p.events[0])), maxEvents, uintptr(milliseconds), 0, 0)
	if errno == 0 { // only EINTR is possible
		p.count = int(count)
	}
}

// nap first clears the timer slack of whichever thread it is on, or the kernel
// would add 50 µs.
func (p *poller) nap(length time.Duration) {
	_, _, _ = syscall.RawSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, 1, 0)
	interval := unix.NsecToTimespec(length.Nanoseconds())
	_, _, _ = syscall.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&interval)), 0, 0)
}

func (p *poller) wake() {
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	_, _ = unix.Write(p.waker, one[:]) // fails only after 2^64 wake-ups
}

func (p *poller) interrupt() { p.parking.interrupt() }

func (p *poller) close() {
	if p.parking != nil {
		p.parking.close()
	}
	p.timer.close()
	_ = unix.Close(p.waker)
	_ = unix.Close(p.epoll)
}
