//go:build linux && !portable

package netloop

import (
	"errors"
	"os"
	"runtime"
	"syscall"
	"time"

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
	_ = p.conn.Read(found) // fails only once the file is closed
}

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
