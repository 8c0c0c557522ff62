//go:build linux && !portable

package netloop

import (
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Socket is a connected socket on its way to a loop. Its calls never block, so
// they bypass the Go scheduler.
type Socket struct {
	fd           int
	poller       *poller
	conn         *Conn
	secure       *secureConn // nil without TLS
	ending       bool        // the peer has closed, so a short read is not the last event
	watchingRoom bool
}

// detach takes a TCP or unix connection away from the Go runtime's poller.
func detach(conn net.Conn) (*Socket, error) {
	defer func() { _ = conn.Close() }()
	source, ok := conn.(syscall.Conn)
	if !ok {
		return nil, fmt.Errorf("%T has no descriptor", conn)
	}
	raw, err := source.SyscallConn()
	if err != nil {
		return nil, err
	}
	var fd int
	var dupErr error
	if err := raw.Control(func(original uintptr) { fd, dupErr = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) }); err != nil {
		return nil, err
	}
	if dupErr != nil {
		return nil, os.NewSyscallError("dup", dupErr)
	}
	return &Socket{fd: fd}, nil
}

// Close discards a socket that no loop took.
func (s *Socket) Close() { s.close(false) }

func (s *Socket) read(p []byte) (n int, more bool, err error) {
	count, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(s.fd), uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), 0, 0, 0)
	return s.readOutcome(int(count), len(p), errno)
}

func (s *Socket) readOutcome(count, room int, errno unix.Errno) (n int, more bool, err error) {
	switch {
	case errno != 0:
		return 0, false, failure(errno)
	case count == 0:
		return 0, false, io.EOF
	}
	return count, count == room || s.ending, nil
}

// failure is nil unless errno ends the connection.
func failure(errno unix.Errno) error {
	if errno == 0 || errno == unix.EAGAIN {
		return nil
	}
	return errno
}

func (s *Socket) write(pieces [][]byte) (n int, blocked bool, err error) {
	n, errno := s.send(pieces)
	if err := failure(errno); err != nil {
		return 0, false, err
	}
	blocked = errno == unix.EAGAIN
	return n, blocked, s.watchRoom(blocked)
}

func (s *Socket) send(pieces [][]byte) (int, unix.Errno) {
	var count uintptr
	var errno unix.Errno
	if len(pieces) == 1 {
		p := pieces[0]
		count, _, errno = syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(s.fd), uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), unix.MSG_NOSIGNAL, 0, 0)
	} else {
		vectors := s.poller.vectors[:len(pieces)]
		for i, p := range pieces {
			vectors[i].Base = &p[0]
			vectors[i].SetLen(len(p))
		}
		message := unix.Msghdr{Iov: &vectors[0]}
		message.SetIovlen(len(vectors))
		count, _, errno = syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&message)), unix.MSG_NOSIGNAL)
		clear(vectors)
	}
	if errno != 0 {
		return 0, errno
	}
	return int(count), 0
}

// watchRoom asks for writability only while blocked: a unix socket would
// otherwise raise an event each time its peer reads.
func (s *Socket) watchRoom(on bool) error {
	if on == s.watchingRoom {
		return nil
	}
	s.watchingRoom = on
	events := uint32(inputEvents)
	if on {
		events |= unix.EPOLLOUT
	}
	return control(s.poller.epoll, unix.EPOLL_CTL_MOD, s.fd, events)
}

func (s *Socket) closeWrite() { _ = unix.Shutdown(s.fd, unix.SHUT_WR) }

func (s *Socket) close(reset bool) {
	if reset {
		_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	}
	if s.poller != nil {
		s.poller.sockets[s.fd] = nil
	}
	_ = unix.Close(s.fd)
}
