//go:build linux && !portable

package netloop

import (
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The parts of linux/io_uring.h that are used here.
const (
	opSend = 26
	opRecv = 27

	setupSubmitAll    = 1 << 7 // since Linux 5.18, which so turns older kernels away
	enterGetEvents    = 1 << 0
	submissionsOffset = 0x10000000
)

type uringParams struct {
	submissions, completions, flags uint32
	_                               [7]uint32
	sq                              struct {
		head, tail uint32
		_          [4]uint32
		array      uint32
		_          [3]uint32
	}
	cq struct {
		head, tail uint32
		_          [3]uint32
		entries    uint32
		_          [4]uint32
	}
}

type submission struct {
	opcode   uint8
	_        [3]uint8
	fd       int32
	_        uint64
	address  uint64
	length   uint32
	msgFlags uint32
	tag      uint64
	_        [3]uint64
}

type completion struct {
	tag    uint64
	result int32
	_      uint32
}

// uring uses io_uring only to make many non-blocking calls for the price of one.
// Nothing is in flight between two runs, so the kernel never holds a buffer.
type uring struct {
	fd             int
	rings, entries []byte // mapped
	sqHead, sqTail *atomic.Uint32
	cqHead, cqTail *atomic.Uint32
	submissions    *[batchSize]submission
	completions    *[2 * batchSize]completion
}

func newURing() (*uring, error) {
	params := uringParams{flags: setupSubmitAll}
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, batchSize, uintptr(unsafe.Pointer(&params)), 0)
	if errno != 0 {
		return nil, os.NewSyscallError("io_uring_setup", errno)
	}
	u := &uring{fd: int(fd)}
	size := max(uintptr(params.sq.array)+unsafe.Sizeof([batchSize]uint32{}), uintptr(params.cq.entries)+unsafe.Sizeof(*u.completions))
	var ringsErr, entriesErr error
	u.rings, ringsErr = unix.Mmap(u.fd, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	u.entries, entriesErr = unix.Mmap(u.fd, submissionsOffset, int(unsafe.Sizeof(*u.submissions)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err := errors.Join(ringsErr, entriesErr); err != nil {
		u.close()
		return nil, os.NewSyscallError("mmap", err)
	}
	word := func(offset uint32) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&u.rings[offset])) }
	u.sqHead, u.sqTail = word(params.sq.head), word(params.sq.tail)
	u.cqHead, u.cqTail = word(params.cq.head), word(params.cq.tail)
	u.submissions = (*[batchSize]submission)(unsafe.Pointer(&u.entries[0]))
	u.completions = (*[2 * batchSize]completion)(unsafe.Pointer(&u.rings[params.cq.entries]))
	for i := range uint32(batchSize) {
		word(params.sq.array + 4*i).Store(i)
	}
	return u, nil
}

// run makes the transfers in order, and returns how many: fewer than all only if
// the kernel is short of memory or refuses the call.
func (u *uring) run(opcode uint8, transfers []transfer) (made int) {
	first, count := u.sqTail.Load(), uintptr(len(transfers))
	for i := range transfers {
		t := &transfers[i]
		u.submissions[(first+uint32(i))%batchSize] = submission{
			opcode: opcode, fd: int32(t.socket.fd), tag: uint64(i), msgFlags: unix.MSG_DONTWAIT,
			address: uint64(uintptr(unsafe.Pointer(&t.data[0]))), length: uint32(len(t.data)),
		}
	}
	u.sqTail.Store(first + uint32(count))
	u.enter(count, count)
	taken := u.sqHead.Load() - first
	u.sqTail.Store(first + taken)

	head := u.cqHead.Load()
	for u.cqTail.Load()-head < taken {
		u.enter(0, uintptr(taken))
	}
	for i := range taken {
		done := &u.completions[(head+i)%uint32(len(u.completions))]
		t := &transfers[done.tag]
		t.count, t.errno = int(max(done.result, 0)), unix.Errno(max(-done.result, 0))
	}
	u.cqHead.Store(head + taken)
	return int(taken)
}

// enter leaves its outcome to be read off the rings.
func (u *uring) enter(submit, await uintptr) {
	_, _, _ = syscall.RawSyscall6(unix.SYS_IO_URING_ENTER, uintptr(u.fd), submit, await, enterGetEvents, 0, 0)
}

func (u *uring) close() {
	_ = unix.Munmap(u.rings)
	_ = unix.Munmap(u.entries)
	_ = unix.Close(u.fd)
}
