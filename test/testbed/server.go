package testbed

import (
	"context"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A Server is a child process whose failures fail the test. Addr, Pid, Kill,
// Wait and Log come from the embedded server.
type Server struct {
	*localserver.Server
	t testing.TB
}

// Start runs any server, such as localserver.Redis(testbed.UnixAddr(t)).
func Start(t testing.TB, spec localserver.Spec) *Server {
	t.Helper()
	s, err := localserver.Start(spec)
	must(t, err)
	t.Cleanup(func() {
		s.Kill() // memcached takes up to a second over SIGTERM
		s.Stop()
	})
	return &Server{Server: s, t: t}
}

// Redis starts a redis-server with extra command-line arguments.
func Redis(t testing.TB, args ...string) *Server {
	t.Helper()
	return Start(t, localserver.Redis(FreeAddr(t), args...))
}

// Memcached starts a memcached with extra command-line arguments.
func Memcached(t testing.TB, args ...string) *Server {
	t.Helper()
	return Start(t, localserver.Memcached(FreeAddr(t), args...))
}

// Cache starts the server of a protocol.
func Cache(t testing.TB, name protocol.Name) *Server {
	t.Helper()
	if name == protocol.Memcached {
		return Memcached(t)
	}
	return Redis(t)
}

// AwaitLogged waits until the server's log has the text.
func (s *Server) AwaitLogged(text string) {
	s.t.Helper()
	Eventually(s.t, "the log to say "+text, func() bool { return strings.Contains(s.Log(), text) })
}

// Pause freezes the server: it keeps its data and sockets and answers nothing.
func (s *Server) Pause() {
	s.t.Helper()
	s.Signal(syscall.SIGSTOP)
	must(s.t, awaitFrozen(s.Pid()))
}

// Resume undoes Pause.
func (s *Server) Resume() { s.t.Helper(); s.Signal(syscall.SIGCONT) }

// Restart kills the server if it is running and starts it on the same address.
func (s *Server) Restart() { s.t.Helper(); must(s.t, s.Server.Restart()) }

// Signal sends a signal to the server.
func (s *Server) Signal(sig os.Signal) { s.t.Helper(); must(s.t, s.Server.Signal(sig)) }

// Prefix is where proxies started by this package keep their keys in etcd.
const Prefix = "/cacheproxy"

// An EtcdServer is a one-member etcd and a client of it.
type EtcdServer struct {
	*Server
	Client *clientv3.Client
}

// Etcd starts an etcd with extra command-line arguments.
func Etcd(t testing.TB, args ...string) *EtcdServer {
	t.Helper()
	// Each heartbeat costs CPU, and a lone member has nobody to send it to.
	args = append([]string{"--heartbeat-interval", "50", "--election-timeout", "250"}, args...)
	s := Start(t, localserver.Etcd(FreeAddr(t), FreeAddr(t), args...))
	redialQuickly := grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 2, MaxDelay: 200 * time.Millisecond},
		MinConnectTimeout: Patience,
	})
	client, err := clientv3.New(clientv3.Config{
		Endpoints:   []string{s.Addr},
		Logger:      zap.NewNop(),
		DialOptions: []grpc.DialOption{redialQuickly},
	})
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return &EtcdServer{Server: s, Client: client}
}

// PutRouting stores a routing document under Prefix and returns its revision.
func (e *EtcdServer) PutRouting(document string) int64 {
	e.t.Helper()
	ctx, cancel := context.WithTimeout(e.t.Context(), Patience)
	defer cancel()
	resp, err := e.Client.Put(ctx, Prefix+"/routing", document)
	must(e.t, err)
	return resp.Header.Revision
}
