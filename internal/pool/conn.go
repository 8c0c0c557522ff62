package pool

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
)

const (
	readSize = 8 << 10
	// smallWrite fits any socket's buffer, so it is sent whether or not the server reads.
	smallWrite = 4 << 10
	// maxWrite is the most that must be sent within a Conn's Timeout.
	maxWrite = 1 << 20
	// eachBatch is how many replies Each holds at a time.
	eachBatch = 16
)

// A Request draws exactly one reply.
type Request struct {
	Wire  []byte
	Shape protocol.Shape
	Keys  [][]byte // needed for the shapes Items and NamedItems only
}

// Command is the request for a Redis command.
func Command[Word string | []byte](words ...Word) Request {
	return Request{Wire: resp.AppendCommand(nil, words...)}
}

// A Conn is one blocking connection, logged in and in its database, for one
// goroutine at a time. Its first failure, or the end of a call's context, closes
// it for good, so that no later request can meet an earlier one's reply. An error
// reply is no failure. The replies that it returns are the caller's to keep.
type Conn struct {
	// Timeout, unless zero, is how long the server may be silent, however long the
	// whole exchange takes.
	Timeout time.Duration

	socket   net.Conn
	codec    protocol.Codec
	maxReply int
	unread   []byte
	marks    uint64 // sent so far
	err      error
	// leaveScope is nil outside one.
	leaveScope func() bool
}

func newConn(socket net.Conn, name protocol.Name, maxReply int) *Conn {
	c := &Conn{socket: socket, codec: resp.NewCodec(protocol.Limits{}), maxReply: maxReply}
	if name == protocol.Memcached {
		c.codec = memcache.NewCodec(protocol.Limits{})
	}
	return c
}

// Do pipelines requests, and returns all their replies or none. Several requests
// end with a mark, which shows that the server skipped no reply and added none.
func (c *Conn) Do(ctx context.Context, requests ...Request) ([][]byte, error) {
	replies := make([][]byte, len(requests))
	if err := c.pipeline(ctx, requests, len(requests), func(i int, reply []byte, _ bool) { replies[i] = reply }); err != nil {
		return nil, err
	}
	return replies, nil
}

// Each is Do for replies too large to hold together. It puts a mark after every few
// requests, so they must not be a transaction, and visit gets their replies once that
// mark has been answered.
func (c *Conn) Each(ctx context.Context, requests []Request, visit func(i int, reply []byte, failed bool)) error {
	return c.pipeline(ctx, requests, eachBatch, visit)
}

func (c *Conn) pipeline(ctx context.Context, requests []Request, batchSize int, visit func(i int, reply []byte, failed bool)) error {
	if len(requests) == 0 {
		return nil
	}
	// A lone request has no neighbour to be taken for, and its reply must count even
	// from a server that then hangs up, as a full one does.
	marked := len(requests) > 1
	var wire []byte
	for i, request := range requests {
		if wire = append(wire, request.Wire...); marked && ((i+1)%batchSize == 0 || i+1 == len(requests)) {
			wire = c.codec.AppendMark(wire, c.marks+uint64(i/batchSize))
		}
	}
	return c.exchange(ctx, wire, func() (err error) {
		if len(c.unread) > 0 {
			return errSurplusReply
		}
		for first := 0; first < len(requests); first += batchSize {
			batch := requests[first:min(first+batchSize, len(requests))]
			replies, failed := make([][]byte, len(batch)), make([]bool, len(batch))
			for i := 0; i < len(batch) && err == nil; i++ {
				replies[i], failed[i], err = c.readReply(batch[i])
			}
			if err == nil && marked {
				err = c.readMark()
			}
			if err == nil && first+len(batch) == len(requests) && len(c.unread) > 0 {
				err = errSurplusReply
			}
			if err != nil {
				return err
			}
			for i := range batch {
				visit(first+i, replies[i], failed[i])
			}
		}
		return nil
	})
}

// Command runs one Redis command. An error reply comes back as a resp.Error.
func (c *Conn) Command(ctx context.Context, words ...string) (resp.Value, error) {
	replies, err := c.Do(ctx, Command(words...))
	if err != nil {
		return nil, err
	}
	reply := resp.Value(replies[0])
	return reply, reply.Err()
}

// Ping returns the line that answers a heartbeat, whatever that says.
func (c *Conn) Ping(ctx context.Context) (line []byte, err error) {
	err = c.exchange(ctx, c.codec.Heartbeat(), func() error {
		line, err = c.readLine()
		return err
	})
	return line, err
}

// Subscribe sends wire, which may be empty, and then passes each RESP value, reply
// or push, to visit for as long as that wants more.
func (c *Conn) Subscribe(ctx context.Context, wire []byte, visit func(resp.Value) (more bool)) error {
	return c.exchange(ctx, wire, func() error {
		for {
			if value, _, err := c.readReply(Request{Shape: protocol.Unasked}); err != nil || !visit(value) {
				return err
			}
		}
	})
}

// Lines sends a request whose reply is too long to hold, and passes each line, with
// its line end, to visit for as long as that wants more. A caller that stops before
// the last must close the connection.
func (c *Conn) Lines(ctx context.Context, wire []byte, visit func(line []byte) (more bool)) error {
	return c.exchange(ctx, wire, func() error {
		for {
			if line, err := c.readLine(); err != nil || !visit(line) {
				return err
			}
		}
	})
}

// Close ends the connection.
func (c *Conn) Close() {
	if c.leaveScope != nil {
		c.leaveScope()
	}
	_ = c.socket.Close()
}

// reset also drops what is unsent, so that fewer writes land late.
func (c *Conn) reset() {
	socket := c.socket
	if secure, ok := socket.(interface{ NetConn() net.Conn }); ok {
		socket = secure.NetConn()
	}
	if tcp, ok := socket.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = socket.Close()
	c.Close()
}

// exchange writes wire and runs read. All I/O passes through it.
func (c *Conn) exchange(ctx context.Context, wire []byte, read func() error) error {
	if err := cmp.Or(c.err, ctx.Err()); err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, c.reset)
	if len(wire) > smallWrite {
		c.err = c.writeWhile(wire, read)
	} else if c.err = c.write(wire); c.err == nil {
		c.err = read()
	}
	failed := c.err != nil
	if !stop() {
		c.err = ctx.Err()
	}
	if !failed {
		return nil // the replies are good even if ctx has just ended
	}
	c.reset()
	return c.err
}

// writeWhile is for a server that stops reading until its replies are taken.
func (c *Conn) writeWhile(wire []byte, read func() error) error {
	written := make(chan error, 1)
	go func() { written <- c.write(wire) }()
	err := read() // whatever fails the write fails this too
	if err != nil {
		c.reset()
	}
	return cmp.Or(err, <-written)
}

func (c *Conn) write(wire []byte) error {
	for piece := range slices.Chunk(wire, maxWrite) {
		c.extendDeadline()
		if _, err := c.socket.Write(piece); err != nil {
			return err
		}
	}
	return nil
}

// extendDeadline covers both directions, as progress in either is no silence.
func (c *Conn) extendDeadline() {
	if c.Timeout > 0 {
		_ = c.socket.SetDeadline(time.Now().Add(c.Timeout))
	}
}

// fill reads more of a reply. It never writes over bytes that take has given out.
func (c *Conn) fill() error {
	held := len(c.unread)
	if held >= c.maxReply {
		return fmt.Errorf("the reply is over %d bytes", c.maxReply)
	}
	if held == cap(c.unread) {
		c.unread = append(make([]byte, 0, held+min(max(held, readSize), c.maxReply-held)), c.unread...)
	}
	c.extendDeadline()
	n, err := c.socket.Read(c.unread[held:cap(c.unread)])
	if c.unread = c.unread[:held+n]; n > 0 {
		return nil
	}
	return err
}

func (c *Conn) take(size int) []byte {
	taken := c.unread[:size:size]
	if c.unread = c.unread[size:]; size > readSize && len(c.unread) == 0 {
		c.unread = nil // or an idle connection would keep a large buffer
	}
	return taken
}

func (c *Conn) readReply(request Request) (reply []byte, failed bool, err error) {
	var exchange protocol.Exchange
	exchange.Expect(request.Shape)
	for _, key := range request.Keys {
		exchange.AddKey(key)
	}
	for scanned := 0; ; {
		n, done, err := c.codec.Scan(&exchange, c.unread[scanned:])
		switch scanned += n; {
		case err != nil:
			line, _, _ := bytes.Cut(c.unread, []byte("\r\n")) // the first holds no value
			return nil, false, fmt.Errorf("it answered %.100q: %w", line, err)
		case done:
			return c.take(scanned), exchange.Failed, nil
		}
		if err := c.fill(); err != nil {
			return nil, false, err
		}
	}
}

func (c *Conn) readLine() ([]byte, error) {
	for scanned := 0; ; {
		if end := bytes.IndexByte(c.unread[scanned:], '\n'); end >= 0 {
			return c.take(scanned + end + 1), nil
		}
		scanned = len(c.unread)
		if err := c.fill(); err != nil {
			return nil, err
		}
	}
}

func (c *Conn) readMark() error {
	for {
		switch size, answer := c.codec.ScanMark(c.marks, c.unread); answer {
		case protocol.MarkMissing:
			return errMiscounted
		case protocol.MarkUnfinished:
			if err := c.fill(); err != nil {
				return err
			}
		default:
			c.take(size)
			c.marks++
			return nil
		}
	}
}
