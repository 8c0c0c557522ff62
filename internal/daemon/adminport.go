package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/daemon/handover"
)

// An adminPort serves HTTP on the admin address. It is the first thing taken and
// the last given up: the fleet takes binding it as proof that every previous
// holder is gone.
type adminPort struct {
	socket net.Listener
	hold   *os.File // keeps the address bound after a successor has taken over

	server    *http.Server
	accepting sync.WaitGroup
	clients   sync.WaitGroup
}

func openAdminPort(process *handover.Process, address string) (*adminPort, error) {
	socket, err := process.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("admin address: %w", err)
	}
	hold, err := socket.(*net.TCPListener).File()
	if err != nil {
		_ = socket.Close()
		return nil, fmt.Errorf("admin address: %w", err)
	}
	return &adminPort{socket: socket, hold: hold}, nil
}

func (a *adminPort) onLoopback() bool { return a.socket.Addr().(*net.TCPAddr).IP.IsLoopback() }

func (a *adminPort) serve(server *http.Server, failed chan<- error) {
	a.server = server
	server.ConnState = func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			a.clients.Add(1)
		case http.StateClosed, http.StateHijacked:
			a.clients.Done()
		}
	}
	a.accepting.Go(func() {
		if err := server.Serve(a.socket); !errors.Is(err, http.ErrServerClosed) && !errors.Is(err, net.ErrClosed) {
			failed <- fmt.Errorf("admin server: %w", err)
		}
	})
}

// retire stops accepting, and waits for the clients it has or for ctx to end.
// Server.Shutdown would drop those whose first request is still on its way.
func (a *adminPort) retire(ctx context.Context) {
	_ = a.socket.Close()
	a.accepting.Wait()
	a.server.SetKeepAlivesEnabled(false)
	defer context.AfterFunc(ctx, func() { _ = a.server.Close() })()
	a.clients.Wait()
}

func (a *adminPort) close() {
	if a.server != nil {
		_ = a.server.Close()
	}
	_ = a.socket.Close()
	_ = a.hold.Close()
}
