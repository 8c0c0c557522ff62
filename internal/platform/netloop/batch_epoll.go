//go:build linux && !portable

package netloop

import "golang.org/x/sys/unix"

const (
	batchSize = 16
	// The stagger keeps the starts of the read buffers from sharing cache sets.
	readStride = readSize + 256
)

// A transfer is one read or write of a socket.
type transfer struct {
	socket *Socket
	data   []byte
	count  int
	errno  unix.Errno
}

// batch puts off the reads, or the writes, of plain sockets so that they share
// a system call. It takes none until start has succeeded.
type batch struct {
	uring     *uring
	space     []byte // to read into
	opcode    uint8
	transfers []transfer
}

func (b *batch) start() (err error) {
	if b.uring, err = newURing(); err == nil {
		b.space, b.transfers = make([]byte, batchSize*readStride), make([]transfer, 0, batchSize)
	}
	return err
}

// read reports whether it took on c's read, which then ends in c.received.
func (b *batch) read(c *Conn) bool {
	socket, plain := c.transport.(*Socket)
	if !plain || b.uring == nil {
		return false
	}
	b.add(opRecv, socket, b.space[len(b.transfers)*readStride:][:readSize:readSize])
	return true
}

// write reports whether it took on c's write, which then ends in c.wrote.
func (b *batch) write(c *Conn) bool {
	socket, plain := c.transport.(*Socket)
	if !plain || b.uring == nil || socket.watchingRoom {
		return false
	}
	pieces := c.Out.Peek(c.loop.pieces[:2])
	if len(pieces) != 1 {
		return false
	}
	b.add(opSend, socket, pieces[0])
	return true
}

func (b *batch) add(opcode uint8, socket *Socket, data []byte) {
	b.opcode, b.transfers = opcode, append(b.transfers, transfer{socket: socket, data: data})
	if len(b.transfers) == batchSize {
		b.run()
	}
}

// run makes the transfers that were put off, and tells their connections.
func (b *batch) run() {
	made := 0
	if len(b.transfers) > 1 { // one alone is cheaper as a plain call
		made = b.uring.run(b.opcode, b.transfers)
	}
	for i := range b.transfers {
		t := &b.transfers[i]
		switch c := t.socket.conn; {
		case b.opcode == opSend: // if it was not made, wrote sends it all
			c.wrote(t.count, failure(t.errno))
		case i < made:
			n, more, err := t.socket.readOutcome(t.count, len(t.data), t.errno)
			c.received(t.data[:n], more, err)
		default:
			c.read()
		}
	}
	clear(b.transfers)
	b.transfers = b.transfers[:0]
}

func (b *batch) close() {
	if b.uring != nil {
		b.uring.close()
	}
}
