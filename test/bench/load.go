//go:build linux

package main

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// patience is how long the load waits for any reply at all.
	patience = 10 * time.Second
	// tick stands for the pacing timer among the clients' numbers.
	tick = -1
)

// A generator keeps at most one batch in flight on each of its connections, and
// compares every reply byte with what is due. It is a single epoll loop that
// spends one write and one read on a batch, since it shares its cores with the
// backends.
type generator struct {
	epoll, timer int
	clients      []*client
	events       []unix.EpollEvent
	input        []byte

	idle      []*client
	latencies []time.Duration
}

func newGenerator(addr string, how manners, connections int) (*generator, error) {
	target, err := netip.ParseAddrPort(addr)
	if err != nil {
		return nil, err
	}
	epoll, epollErr := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	timer, timerErr := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC)
	g := &generator{epoll: epoll, timer: timer, events: make([]unix.EpollEvent, connections+1), input: make([]byte, 64<<10)}
	err = errors.Join(epollErr, timerErr, g.watch(timer, tick))
	for len(g.clients) < connections && err == nil {
		err = g.connect(target, how)
	}
	if err != nil {
		g.close()
		return nil, fmt.Errorf("connecting to %s: %w", addr, err)
	}
	return g, nil
}

func (g *generator) watch(fd, number int) error {
	return unix.EpollCtl(g.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(number)})
}

func (g *generator) connect(target netip.AddrPort, how manners) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	c := &client{socket: socket{fd: fd}}
	g.clients, g.idle = append(g.clients, c), append(g.idle, c)
	return errors.Join(c.connect(target, how), g.watch(fd, len(g.clients)-1))
}

func (g *generator) close() {
	for _, c := range g.clients {
		_ = unix.Close(c.fd)
	}
	_ = unix.Close(g.timer)
	_ = unix.Close(g.epoll)
}

// run keeps every connection busy until the source or the time runs out, waits
// for the last replies, and returns how long each batch took.
func (g *generator) run(next source, limit time.Duration) ([]time.Duration, error) {
	deadline := time.Now().Add(limit)
	g.latencies = nil
	more := true
	refill := func() (err error) {
		for more && len(g.idle) > 0 && err == nil {
			more, err = g.send(next, time.Now())
		}
		more = more && time.Now().Before(deadline)
		return err
	}
	err := refill()
	for err == nil && len(g.idle) < len(g.clients) {
		err = g.receive(refill)
	}
	return g.latencies, err
}

// runAtRate sends batches on a fixed schedule, and times each from when it was
// due, so that a stall counts against every batch that it held up.
func (g *generator) runAtRate(next source, rate float64, limit time.Duration) ([]time.Duration, error) {
	gap := time.Duration(float64(time.Second) / rate)
	due, total, sent := time.Now(), max(int(limit/gap), 1), 0
	g.latencies = nil
	refill := func() error {
		for ; sent < total && len(g.idle) > 0 && time.Since(due) >= 0; sent, due = sent+1, due.Add(gap) {
			if _, err := g.send(next, due); err != nil {
				return err
			}
		}
		return nil
	}
	err := refill()
	for err == nil && len(g.latencies) < total {
		var alarm unix.ItimerSpec // setting the timer also clears its last tick
		if sent < total && len(g.idle) > 0 {
			alarm.Value = unix.NsecToTimespec(max(time.Until(due), 1).Nanoseconds())
		}
		err = errors.Join(unix.TimerfdSettime(g.timer, 0, &alarm, nil), g.receive(refill))
	}
	return g.latencies, errors.Join(err, unix.TimerfdSettime(g.timer, 0, &unix.ItimerSpec{}, nil))
}

// send puts a batch on the connection that has been idle the longest.
func (g *generator) send(next source, since time.Time) (more bool, err error) {
	c := g.idle[0]
	c.requests, c.replies, c.received, c.since = c.requests[:0], c.replies[:0], 0, since
	c.queries = c.queries[:0]
	if next(&c.batch); len(c.requests) == 0 {
		return false, nil
	}
	g.idle = g.idle[1:]
	if _, err := c.stream.Write(c.requests); err != nil {
		return false, fmt.Errorf("sending a request: %w", err)
	}
	return true, nil
}

// receive waits for events, and calls refill after each.
func (g *generator) receive(refill func() error) error {
	ready, err := unix.EpollWait(g.epoll, g.events, int(patience.Milliseconds()))
	switch {
	case errors.Is(err, unix.EINTR):
		return nil
	case err != nil:
		return err
	case ready == 0:
		return fmt.Errorf("no reply for %v", patience)
	}
	for _, event := range g.events[:ready] {
		if event.Fd != tick {
			c := g.clients[event.Fd]
			done, err := c.read(g.input)
			if err != nil {
				return err
			}
			if done {
				g.latencies, g.idle = append(g.latencies, time.Since(c.since)), append(g.idle, c)
			}
		}
		if err := refill(); err != nil {
			return err
		}
	}
	return nil
}
