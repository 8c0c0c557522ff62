package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	acceptRetryDelay = 20 * time.Millisecond
	// otherDescriptors covers listeners, etcd, the admin port, logs and dials.
	otherDescriptors = 24
	loopDescriptors  = 5 // two of epoll, an eventfd, a timerfd and io_uring
	// maxHandshakes bounds the TLS handshakes under way on one listener. Further
	// clients wait their turn.
	maxHandshakes = 1024
)

// Serve starts accepting a listener's clients from socket, which it comes to
// own. A plan must have been applied.
func (p *Proxy) Serve(socket net.Listener, listener config.Listener) {
	p.listenersLock.Lock()
	defer p.listenersLock.Unlock()
	p.listeners = append(p.listeners, socket)
	p.accepting.Go(func() { p.accept(socket, &listener) })
}

// Connect returns a connection to a guest, as if a listener had accepted it. A plan
// must have been applied.
func (p *Proxy) Connect(listener *config.Listener) (net.Conn, error) {
	p.listenersLock.Lock()
	defer p.listenersLock.Unlock()
	if p.closedToAll {
		return nil, net.ErrClosed
	}
	if !p.clientCame() {
		p.turnedAway.Add(1)
		p.clientLeft()
		return nil, fmt.Errorf("too many connections are open; the limit is %d", p.maxClients.Load())
	}
	w := p.nextWorker()
	pipe, name := w.loop.NewPipe(), netloop.PipeAddr(listener.Address)
	w.loop.Post(func() { w.openSession(pipe, listener, name) })
	return pipe.Conn(name), nil
}

func (p *Proxy) nextWorker() *worker { return p.workers[p.accepted.Add(1)%uint64(len(p.workers))] }

func (p *Proxy) closeListeners() {
	p.listenersLock.Lock()
	defer p.listenersLock.Unlock()
	p.closedToAll = true
	for _, socket := range p.listeners {
		_ = socket.Close()
	}
	p.accepting.Wait()
}

func (p *Proxy) accept(socket net.Listener, listener *config.Listener) {
	handshakes := make(chan struct{}, maxHandshakes)
	for {
		conn, err := socket.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			p.log.Warn("cannot accept a client", zap.Error(err))
			time.Sleep(acceptRetryDelay)
		case !p.clientCame():
			p.turnAway(conn, listener)
			p.clientLeft()
		case listener.TLS == nil:
			p.admit(conn, listener)
		default:
			p.handshaking.Go(func() { p.admitSecurely(p.open, conn, listener, handshakes) })
		}
	}
}

func (p *Proxy) admitSecurely(ctx context.Context, conn net.Conn, listener *config.Listener, handshakes chan struct{}) {
	ctx, cancel := context.WithTimeout(ctx, p.limits.StallTimeout)
	defer cancel()
	var secure net.Conn
	settings, err := listener.TLS.Open(credentials.FromContext(ctx))
	if err == nil {
		select {
		case handshakes <- struct{}{}:
			secure, err = netloop.Secure(ctx, conn, tls.Server, settings.Current())
			<-handshakes
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if err == nil {
		p.admit(secure, listener)
		return
	}
	// A load balancer's check connects and leaves without a word.
	if !errors.Is(err, io.EOF) && !errors.Is(err, context.Canceled) {
		p.log.Warn("TLS handshake failed", zap.Stringer("client", conn.RemoteAddr()), zap.String("listener", listener.Address), zap.Error(err))
	}
	_ = conn.Close()
	p.clientLeft()
}

// admit hands a client to the next worker in turn.
func (p *Proxy) admit(conn net.Conn, listener *config.Listener) {
	peer := conn.RemoteAddr()
	socket, err := netloop.Detach(conn)
	if err != nil {
		p.log.Warn("cannot accept a client", zap.Error(err))
		p.clientLeft()
		return
	}
	w := p.nextWorker()
	w.loop.Post(func() { w.openSession(socket, listener, peer) })
}

// clientCame counts a client, and reports whether there is room for it.
func (p *Proxy) clientCame() bool {
	p.connected.Add(1)
	return p.clients.Add(1)+p.private.Load() <= p.maxClients.Load()
}

func (p *Proxy) clientLeft() {
	p.clients.Add(-1)
	p.connected.Done()
}

// turnAway says what a full server says. A fresh socket has room, so the write
// does not block.
func (p *Proxy) turnAway(conn net.Conn, listener *config.Listener) {
	p.turnedAway.Add(1)
	p.log.Warn("client refused: too many clients", zap.Int64("limit", p.maxClients.Load()))
	message := "-ERR max number of clients reached\r\n"
	if listener.Protocol == protocol.Memcached {
		message = "ERROR Too many open connections\r\n"
	}
	if listener.TLS == nil {
		_, _ = io.WriteString(conn, message)
	}
	_ = conn.Close()
}

// fitClientsToDescriptors lowers the client limit until clients can never take
// the descriptors that backends need.
func (p *Proxy) fitClientsToDescriptors(view *plan.View) {
	limit := int64(p.limits.MaxClients)
	var descriptors syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &descriptors) == nil {
		var first, further int64
		for target := range pool.TargetsIn(view) {
			if connections := 2 * int64(len(p.workers)); target.Number == 0 { // RESP2 and RESP3
				first += connections
			} else {
				further += connections
			}
		}
		spare := int64(min(descriptors.Cur, math.MaxInt32)) - int64(otherDescriptors+loopDescriptors*len(p.workers)) - first
		spare -= min(further, spare/2) // most databases are idle, and must not crowd the clients out
		limit = min(limit, max(spare, 1))
	}
	if p.maxClients.Swap(limit) != limit && limit < int64(p.limits.MaxClients) {
		p.log.Info("the descriptor limit allows fewer clients than limits.max_clients", zap.Int64("clients", limit))
	}
}
