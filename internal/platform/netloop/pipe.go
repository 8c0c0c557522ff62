package netloop

import (
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// pipeSize bounds what a pipe holds in each direction.
const pipeSize = 64 << 10

// A Pipe stands in for a socket between a loop and other goroutines of its process,
// and costs no system call. The loop attaches the Pipe, and the others use its Conn.
// Its lock is shared by its two ends only.
type Pipe struct {
	loop *Loop
	conn *Conn // the loop's alone

	// queued is set while the pipe is on the loop's list, which next continues.
	queued atomic.Bool
	next   *Pipe

	mu       sync.Mutex
	inward   flow // to the loop
	outward  flow
	blocked  bool  // the loop waits for room in outward
	hungUp   bool  // the far end has closed
	endCause error // what the far end reads last, once the loop has closed
}

// A flow is one direction of a Pipe, and the far end's means to wait for it.
type flow struct {
	data  []byte
	start int // of what is unread

	changed  sync.Cond
	deadline time.Time
	timer    *time.Timer
	timerDue time.Time // zero unless the timer is set
}

// NewPipe may be called from any goroutine.
func (l *Loop) NewPipe() *Pipe {
	p := &Pipe{loop: l}
	p.inward.changed.L, p.outward.changed.L = &p.mu, &p.mu
	return p
}

func (f *flow) len() int { return len(f.data) - f.start }

func (f *flow) put(p []byte) int {
	p = p[:min(len(p), pipeSize-f.len())]
	if f.start > 0 && len(f.data)+len(p) > cap(f.data) {
		f.data, f.start = f.data[:copy(f.data, f.data[f.start:])], 0
	}
	f.data = append(f.data, p...)
	return len(p)
}

func (f *flow) take(p []byte) int {
	n := copy(p, f.data[f.start:])
	if f.start += n; f.start == len(f.data) {
		f.data, f.start = f.data[:0], 0
	}
	return n
}

func (f *flow) expired() bool { return !f.deadline.IsZero() && time.Until(f.deadline) <= 0 }

// wait returns at a change, or at the deadline or before. Clients move the deadline on
// for every request, so a timer that is due earlier is left to fire.
func (f *flow) wait() {
	if !f.deadline.IsZero() && (f.timerDue.IsZero() || f.deadline.Before(f.timerDue)) {
		if f.timerDue = f.deadline; f.timer == nil {
			f.timer = time.AfterFunc(time.Until(f.deadline), f.fire)
		} else {
			f.timer.Reset(time.Until(f.deadline))
		}
	}
	f.changed.Wait()
}

func (f *flow) fire() {
	f.changed.L.Lock()
	defer f.changed.L.Unlock()
	f.timerDue = time.Time{}
	f.changed.Broadcast()
}

func (f *flow) end() {
	if f.timer != nil {
		f.timer.Stop()
	}
	f.changed.Broadcast()
}

// raise has the loop look at the pipe.
func (p *Pipe) raise() {
	if p.queued.Swap(true) {
		return
	}
	for raised := &p.loop.raised; ; {
		if p.next = raised.Load(); raised.CompareAndSwap(p.next, p) {
			break
		}
	}
	if p.loop.asleep.CompareAndSwap(true, false) {
		p.loop.poller.interrupt()
	}
}

// waitAsGuest is the wait of a loop that may have pipes.
func (l *Loop) waitAsGuest() (woken bool) {
	until := l.waitUntil()
	// A pipe that is raised after this check finds asleep set.
	if l.asleep.Store(true); l.raised.Load() != nil {
		until = l.now
	}
	woken = l.poller.wait(l.now, until, false)
	l.asleep.Store(false)
	for p := l.raised.Swap(nil); p != nil; {
		next := p.next
		p.next = nil
		if p.queued.Store(false); p.conn != nil {
			p.conn.notify(true, true)
		}
		p = next
	}
	return woken
}

func (p *Pipe) attach(c *Conn) error {
	p.conn, c.transport = c, p
	c.notify(true, false) // the far end may have written already
	return nil
}

func (p *Pipe) read(into []byte) (n int, more bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	ended := p.hungUp || p.endCause != nil
	if n = p.inward.take(into); n == 0 && ended {
		return 0, false, io.EOF
	}
	p.inward.changed.Broadcast()
	return n, ended || p.inward.len() > 0, nil
}

func (p *Pipe) write(pieces [][]byte) (n int, blocked bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.hungUp {
		return 0, false, syscall.EPIPE
	}
	p.blocked = false
	for _, piece := range pieces {
		count := p.outward.put(piece)
		if n += count; count < len(piece) {
			p.blocked = true
			break
		}
	}
	p.outward.changed.Broadcast()
	return n, p.blocked, nil
}

// closeWrite ends both directions: no reset can destroy the last replies, so the
// loop need not linger.
func (p *Pipe) closeWrite() {
	p.close(false)
	p.conn.notify(true, false)
}

func (p *Pipe) close(reset bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.endCause = io.EOF; reset {
		p.endCause, p.outward.data, p.outward.start = syscall.ECONNRESET, nil, 0
	}
	p.inward.data, p.inward.start = nil, 0
	p.inward.end()
	p.outward.end()
}

// send is the far end's write.
func (p *Pipe) send(data []byte) (n int, err error) {
	p.mu.Lock()
	for {
		switch {
		case p.hungUp:
			err = net.ErrClosed
		case p.inward.expired():
			err = os.ErrDeadlineExceeded
		case p.endCause != nil:
			err = syscall.EPIPE
		default:
			n += p.inward.put(data[n:])
		}
		if err != nil || n == len(data) {
			p.mu.Unlock()
			p.raise()
			return n, err
		}
		p.raise()
		p.inward.wait()
	}
}

// receive is the far end's read.
func (p *Pipe) receive(into []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; ; p.outward.wait() {
		switch {
		case p.hungUp:
			return 0, net.ErrClosed
		case p.outward.expired():
			return 0, os.ErrDeadlineExceeded
		case p.outward.len() > 0 || len(into) == 0:
			n := p.outward.take(into)
			if p.blocked && p.outward.len() <= pipeSize/2 {
				p.blocked = false
				p.raise()
			}
			return n, nil
		case p.endCause != nil:
			return 0, p.endCause
		}
	}
}

// hangUp is the far end's close. The loop still gets what was written.
func (p *Pipe) hangUp() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.hungUp {
		return net.ErrClosed
	}
	p.hungUp, p.outward.data, p.outward.start = true, nil, 0
	p.inward.end()
	p.outward.end()
	p.raise()
	return nil
}
