package testbed

import (
	"net"
	"testing"

	"github.com/tidwall/redcon"
)

// ScriptedRedis serves RESP with a handler and returns its address. It is for
// faults that a real server cannot give on cue. Each connection calls the
// handler from its own goroutine. What it writes to conn is sent after the
// batch of requests; conn.NetConn() sends at once. The PING with an argument
// that ends each of the proxy's batches is answered without the handler.
func ScriptedRedis(t testing.TB, handle func(conn redcon.Conn, args []string)) string {
	t.Helper()
	listener := listen(t)
	go func() {
		_ = redcon.Serve(listener, func(conn redcon.Conn, command redcon.Command) {
			if len(command.Args) == 2 && string(command.Args[0]) == "PING" {
				conn.WriteBulk(command.Args[1])
				return
			}
			args := make([]string, len(command.Args))
			for i, arg := range command.Args {
				args[i] = string(arg)
			}
			handle(conn, args)
		}, nil, nil)
	}()
	return listener.Addr().String()
}

func listen(t testing.TB) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", FreeAddr(t))
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}
