package pool

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/redcon"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

type noOwner struct{}

func (noOwner) EndIteration(int, time.Duration) time.Duration { return 0 }

// movableName resolves every host to one address, or to none.
type movableName struct{ address atomic.Pointer[netip.Addr] }

func (m *movableName) moveTo(ip string) { m.address.Store(new(netip.MustParseAddr(ip))) }

func (m *movableName) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	if address := m.address.Load(); address != nil {
		return []netip.Addr{*address}, nil
	}
	return nil, errors.New("no such host")
}

// serveOwnAddress answers every command with the IP that it listens on.
func serveOwnAddress(t *testing.T, ip, port string) (boundPort string, stop func()) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", net.JoinHostPort(ip, port))
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = redcon.Serve(listener, func(conn redcon.Conn, command redcon.Command) {
			if len(command.Args) == 2 && string(command.Args[0]) == "PING" {
				conn.WriteBulk(command.Args[1]) // a mark
			} else {
				conn.WriteString(ip)
			}
		}, nil, nil)
	}()
	stop = func() { _ = listener.Close() }
	t.Cleanup(stop)
	_, boundPort, _ = net.SplitHostPort(listener.Addr().String())
	return boundPort, stop
}

type replies chan string

func (r replies) Receive(reply Reply) {
	if reply.Err != nil {
		r <- reply.Err.Failure.String()
	} else {
		r <- string(reply.last)
	}
}

func startLoop(t *testing.T) *netloop.Loop {
	t.Helper()
	loop, err := netloop.New()
	if err != nil {
		t.Fatal(err)
	}
	go loop.Run(noOwner{})
	t.Cleanup(loop.Stop)
	return loop
}

func TestAHostNameIsFollowed(t *testing.T) {
	port, _ := serveOwnAddress(t, "127.0.0.1", "0")
	_, stopSecond := serveOwnAddress(t, "127.0.0.2", port)
	loop := startLoop(t)

	name := &movableName{}
	options := &Options{Loop: loop, Log: zap.NewNop(), Resolver: name, MaxUnsent: 1 << 20, MaxReplySize: 1 << 20}
	target := Target{Network: "tcp", Address: net.JoinHostPort("cache.test", port)}
	codec := resp.NewCodec(protocol.Limits{})
	var backend *Backend
	loop.Call(func() { backend = NewBackend(options, target, codec, time.Minute) })
	defer loop.Call(backend.Close)

	// askUntil returns the other outcomes that it met on the way.
	askUntil := func(want string) map[string]bool {
		t.Helper()
		others, answers := map[string]bool{}, make(replies, 1)
		for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); {
			loop.Call(func() {
				backend.Send(&Call{To: answers}, codec.Heartbeat())
				backend.keepAlive()
			})
			got := <-answers
			if got == want {
				return others
			}
			others[got] = true
		}
		t.Fatalf("never got %q, only %v", want, others)
		return nil
	}

	askUntil("unavailable")
	name.moveTo("127.0.0.1")
	askUntil("+127.0.0.1\r\n")

	name.moveTo("127.0.0.2")
	others := askUntil("+127.0.0.2\r\n")
	if delete(others, "+127.0.0.1\r\n"); len(others) > 0 {
		t.Errorf("moving between live servers failed requests: %v", others)
	}

	stopSecond()
	name.moveTo("127.0.0.1")
	askUntil("+127.0.0.1\r\n")
}

// countedLookups resolves nothing.
type countedLookups struct{ atomic.Int32 }

func (c *countedLookups) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	c.Add(1)
	return nil, errors.New("no such host")
}

func TestAMasterWithNoPrimaryIsNotLookedUp(t *testing.T) {
	t.Parallel()
	table, err := routing.Parse([]byte(`pools:
  masters: {protocol: redis, sentinel: ["127.0.0.1:1"], servers: [{name: carts}, {name: "6379"}]}
  plain: {protocol: redis, servers: [{name: "6379", address: "unknown:6379"}]}
`))
	if err != nil {
		t.Fatal(err)
	}
	lookups, masters := &countedLookups{}, table.Pool("masters")
	for index := range masters.Servers {
		_, _, err := connect(t.Context(), lookups, TargetOf(masters, index))
		if err == nil || !strings.Contains(err.Error(), "no known primary") || lookups.Load() > 0 {
			t.Fatalf("got %v after %d lookups", err, lookups.Load())
		}
	}
	if _, _, err := connect(t.Context(), lookups, TargetOf(table.Pool("plain"), 0)); lookups.Load() != 1 {
		t.Errorf("a host that the document names was not looked up: %v", err)
	}
}
