package testbed

import (
	"io"
	"net"
	"testing"
)

// Rewrite relays to a server, and passes each piece of the requests, as it was
// read, through edit. An edit that blocks holds up only its own connection.
func Rewrite(t testing.TB, target string, edit func(piece []byte) []byte) (addr string) {
	t.Helper()
	listener := listen(t)
	relay := func(client net.Conn) {
		defer client.Close()
		server, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		defer server.Close()
		go func() { _, _ = io.Copy(client, server) }()
		for buffer := make([]byte, 64<<10); err == nil; {
			var n int
			n, err = client.Read(buffer)
			_, _ = server.Write(edit(buffer[:n]))
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go relay(client)
		}
	}()
	return listener.Addr().String()
}
