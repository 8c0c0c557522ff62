package testbed

import (
	"net"
	"sync"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A Relay is a TCP hop in front of a server, for breaking the network to it.
type Relay struct {
	Addr string

	target  string
	mu      sync.Mutex
	changed *sync.Cond
	state   linkState
	delay   time.Duration
	flows   map[*flow]struct{}
}

type linkState int

const (
	passing linkState = iota
	cut
	stalled
	blackHoled
)

// A flow is one relayed connection.
type flow struct {
	client, server net.Conn
	lost           bool // it has been black-holed, and stays silent for good
	stalled        bool // alone, by StallSome
}

// StartRelay forwards connections to the target until told otherwise.
func StartRelay(t testing.TB, target string) *Relay {
	t.Helper()
	listener := listen(t)
	return startRelay(t, listener, listener.Addr().String(), target)
}

// StartUnixRelay is StartRelay on a unix socket.
func StartUnixRelay(t testing.TB, target string) *Relay {
	t.Helper()
	addr := UnixAddr(t)
	listener, err := net.Listen(routing.SplitAddress(addr))
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return startRelay(t, listener, addr, target)
}

func startRelay(t testing.TB, listener net.Listener, addr, target string) *Relay {
	r := &Relay{Addr: addr, target: target, flows: map[*flow]struct{}{}}
	r.changed = sync.NewCond(&r.mu)
	t.Cleanup(r.Cut)
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go r.serve(client)
		}
	}()
	return r
}

// Cut closes every connection, and new ones as they arrive.
func (r *Relay) Cut() { r.set(cut) }

// Stall holds all bytes back; Heal delivers them late.
func (r *Relay) Stall() { r.set(stalled) }

// BlackHole discards all bytes and tells neither side. The connections it
// touches stay silent even after Heal, like flows a firewall has forgotten.
func (r *Relay) BlackHole() { r.set(blackHoled) }

// StallSome is Stall for about half of the open connections, and no new one. So
// some clients lose the server while others go on.
func (r *Relay) StallSome() {
	r.mu.Lock()
	defer r.mu.Unlock()
	chosen := true
	for f := range r.flows {
		f.stalled, chosen = chosen, !chosen
	}
}

// Delay holds each piece of data back for a time, in both directions.
func (r *Relay) Delay(delay time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.delay = delay
}

// Reset aborts the open connections, and lets new ones pass.
func (r *Relay) Reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for f := range r.flows {
		if client, isTCP := f.client.(*net.TCPConn); isTCP {
			_ = client.SetLinger(0)
		}
		r.drop(f)
	}
}

// PointAt leads new connections to another server, and leaves the open ones alone.
func (r *Relay) PointAt(target string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.target = target
}

// Heal forwards again.
func (r *Relay) Heal() { r.set(passing) }

func (r *Relay) set(state linkState) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.state, r.delay = state, 0
	for f := range r.flows {
		r.apply(f)
	}
	r.changed.Broadcast()
}

func (r *Relay) apply(f *flow) {
	f.stalled = false
	f.lost = f.lost || r.state == blackHoled
	if r.state == cut {
		r.drop(f)
	}
}

func (r *Relay) drop(f *flow) {
	_ = f.client.Close()
	_ = f.server.Close()
	delete(r.flows, f)
	f.stalled = false
}

func (r *Relay) serve(client net.Conn) {
	r.mu.Lock()
	network, address := routing.SplitAddress(r.target)
	r.mu.Unlock()
	server, err := net.Dial(network, address)
	if err != nil {
		_ = client.Close()
		return
	}
	f := &flow{client: client, server: server}
	r.mu.Lock()
	r.flows[f] = struct{}{}
	r.apply(f)
	r.mu.Unlock()
	go r.pump(f, server, client)
	r.pump(f, client, server)
}

func (r *Relay) pump(f *flow, from, to net.Conn) {
	buf := make([]byte, 32<<10)
	for {
		n, err := from.Read(buf)
		r.mu.Lock()
		for r.state == stalled || f.stalled {
			r.changed.Wait()
		}
		lost, delay := f.lost, r.delay
		if err != nil && !lost {
			r.drop(f)
		}
		r.mu.Unlock()
		if err != nil {
			return
		}
		if !lost {
			time.Sleep(delay)
			_, _ = to.Write(buf[:n]) // the opposite pump sees a broken peer
		}
	}
}
