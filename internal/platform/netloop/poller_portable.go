//go:build !linux || portable

package netloop

import (
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

// event is a change in a socket's readiness.
type event struct {
	socket             *Socket
	readable, writable bool
}

type poller struct {
	events chan event // senders wait when it is full
	woken  wakeup.Signal
	timer  *time.Timer
}

func newPoller() (*poller, error) {
	return &poller{events: make(chan event, 1024), woken: wakeup.New(), timer: time.NewTimer(time.Hour)}, nil
}

func (p *poller) watch(socket *Socket, conn *Conn) error {
	socket.conn = conn
	go socket.pumpInput(p.events)
	go socket.pumpOutput(p.events)
	return nil
}

// wait notifies connections of their events, and reports whether wake was called.
func (p *poller) wait(now, until time.Duration, _ bool) (woken bool) {
	p.timer.Stop()
	if until != forever {
		p.timer.Reset(until - now)
	}
	select {
	case <-p.timer.C:
	case <-p.woken:
		woken = true
	case e := <-p.events:
		e.socket.conn.notify(e.readable, e.writable)
	}
	for range len(p.events) {
		e := <-p.events
		e.socket.conn.notify(e.readable, e.writable)
	}
	return woken
}

// nap does nothing: the goroutines behind each socket already batch.
func (p *poller) nap(time.Duration) {}

func (p *poller) wake() { p.woken.Send() }

func (p *poller) interrupt() { p.wake() }

func (p *poller) close() { p.timer.Stop() }

// batch takes nothing on: only Linux can share a system call between sockets.
type batch struct{}

func (batch) start() error     { return errors.ErrUnsupported }
func (batch) read(*Conn) bool  { return false }
func (batch) write(*Conn) bool { return false }
func (batch) run()             {}
func (batch) close()           {}
