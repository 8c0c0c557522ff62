//go:build linux && !portable

package netloop

import (
	"encoding/binary"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	maxEvents   = 512
	inputEvents = unix.EPOLLIN | unix.EPOLLRDHUP | unix.EPOLLET
	endEvents   = unix.EPOLLRDHUP | unix.EPOLLHUP | unix.EPOLLERR
)

type poller struct {
	epoll   int
	waker   int       // an eventfd
	sockets []*Socket // by descriptor
	busy    bool      // the last wait found events
	events  [maxEvents]unix.EpollEvent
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
	if err := p.control(unix.EPOLL_CTL_ADD, p.waker, inputEvents); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *poller) control(operation, fd int, events uint32) error {
	event := unix.EpollEvent{Events: events, Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.epoll, operation, fd, &event))
}

func (p *poller) watch(socket *Socket, conn *Conn) error {
	if err := p.control(unix.EPOLL_CTL_ADD, socket.fd, inputEvents); err != nil {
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
func (p *poller) wait(patience time.Duration) (woken bool) {
	count := p.collect(patience)
	p.busy = count > 0
	for _, event := range p.events[:count] {
		if int(event.Fd) == p.waker {
			woken = true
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

// collect keeps its processor for a short wait while traffic flows: handing it
// to the Go scheduler and back costs more than a request does. The runtime's
// preemption signal still interrupts that wait. An idle loop blocks normally.
func (p *poller) collect(patience time.Duration) int {
	milliseconds := -1
	if patience != forever {
		milliseconds = int((patience + time.Millisecond - 1) / time.Millisecond)
	}
	if !p.busy && milliseconds != 0 {
		count, _ := unix.EpollWait(p.epoll, p.events[:], milliseconds) // only EINTR is possible
		return max(count, 0)
	}
	if milliseconds < 0 || milliseconds > busyWaitMilliseconds {
		milliseconds = busyWaitMilliseconds
	}
	count, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll),
		uintptr(unsafe.Pointer(&p.events[0])), maxEvents, uintptr(milliseconds), 0, 0)
	if errno != 0 {
		return 0
	}
	return int(count)
}

const busyWaitMilliseconds = 10

func (p *poller) nap(length time.Duration) {
	interval := unix.NsecToTimespec(length.Nanoseconds())
	_, _, _ = syscall.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&interval)), 0, 0)
}

func (p *poller) wake() {
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	_, _ = unix.Write(p.waker, one[:]) // fails only after 2^64 wake-ups
}

func (p *poller) close() {
	_ = unix.Close(p.waker)
	_ = unix.Close(p.epoll)
}
