//go:build !linux || portable

package netloop

import "net"

const (
	portableReadSize  = 16 << 10
	portableWriteSize = 256 << 10
)

type readResult struct {
	data []byte
	err  error
}

// Socket is a connected socket on its way to a loop. Two goroutines make the
// blocking calls, each one buffer ahead of the loop.
type Socket struct {
	stream   net.Conn
	conn     *Conn
	secure   *secureConn // nil without TLS
	rest     readResult  // what the last read left of a result
	received chan readResult
	consumed chan struct{} // the read buffer may be used again
	outgoing chan []byte
	written  chan error
	writing  bool
	closed   chan struct{}
}

func detach(conn net.Conn) (*Socket, error) {
	return &Socket{
		stream:   conn,
		received: make(chan readResult, 1),
		consumed: make(chan struct{}, 1),
		outgoing: make(chan []byte, 1),
		written:  make(chan error, 1),
		closed:   make(chan struct{}),
	}, nil
}

// Close discards a socket that no loop took.
func (s *Socket) Close() { s.close(false) }

func (s *Socket) pumpInput(events chan<- event) {
	space := make([]byte, portableReadSize)
	for {
		n, err := s.stream.Read(space)
		s.received <- readResult{space[:n], err}
		s.raise(events, event{socket: s, readable: true})
		select {
		case <-s.consumed:
		case <-s.closed:
			return
		}
	}
}

func (s *Socket) pumpOutput(events chan<- event) {
	for {
		select {
		case data := <-s.outgoing:
			_, err := s.stream.Write(data)
			s.written <- err
			s.raise(events, event{socket: s, writable: true})
		case <-s.closed:
			return
		}
	}
}

func (s *Socket) raise(events chan<- event, e event) {
	select {
	case events <- e:
	case <-s.closed:
	}
}

func (s *Socket) read(p []byte) (n int, more bool, err error) {
	if len(s.rest.data) == 0 && s.rest.err == nil {
		select {
		case s.rest = <-s.received:
		default:
		}
	}
	if len(s.rest.data) == 0 {
		return 0, false, s.rest.err
	}
	n = copy(p, s.rest.data)
	if s.rest.data = s.rest.data[n:]; len(s.rest.data) > 0 || s.rest.err != nil {
		return n, true, nil
	}
	s.consumed <- struct{}{}
	return n, false, nil
}

// write always reports blocked, so that the loop knows when the bytes have left.
func (s *Socket) write(pieces [][]byte) (n int, blocked bool, err error) {
	if s.writing {
		if err := <-s.written; err != nil {
			return 0, false, err
		}
	}
	var data []byte
	for _, piece := range pieces {
		if data = append(data, piece...); len(data) >= portableWriteSize {
			break
		}
	}
	s.writing = true
	s.outgoing <- data
	return len(data), true, nil
}

func (s *Socket) closeWrite() {
	if stream, ok := s.stream.(interface{ CloseWrite() error }); ok {
		_ = stream.CloseWrite()
	}
}

func (s *Socket) close(reset bool) {
	if tcp, ok := s.stream.(*net.TCPConn); ok && reset {
		_ = tcp.SetLinger(0)
	}
	close(s.closed)
	_ = s.stream.Close()
}
