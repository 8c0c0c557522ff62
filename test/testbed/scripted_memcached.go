package testbed

import (
	"bufio"
	"io"
	"net"
	"strconv"
	"strings"
	"testing"
)

// ScriptedMemcached serves memcached's text protocol with a handler and returns
// its address. It is for faults and versions that the real server cannot give on
// cue. Each connection calls the handler from its own goroutine, with the words
// of a request's line, and is sent what it returns. Data blocks are dropped.
// mn and version, which end the proxy's batches, are answered without the handler.
func ScriptedMemcached(t testing.TB, handle func(words []string) string) string {
	t.Helper()
	listener := listen(t)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go serveScript(conn, handle)
		}
	}()
	return listener.Addr().String()
}

func serveScript(conn net.Conn, handle func(words []string) string) {
	defer conn.Close()
	for in := bufio.NewReader(conn); ; {
		line, err := in.ReadString('\n')
		words := strings.Fields(line)
		if err != nil || len(words) == 0 {
			return
		}
		if _, err := in.Discard(dataBlockSize(words)); err != nil {
			return
		}
		reply, isMark := map[string]string{"mn": "MN\r\n", "version": "VERSION 1.6.0\r\n"}[words[0]]
		if !isMark {
			reply = handle(words)
		}
		if _, err := io.WriteString(conn, reply); err != nil {
			return
		}
	}
}

func dataBlockSize(words []string) int {
	at := map[string]int{"ms": 2, "set": 4, "add": 4, "replace": 4, "append": 4, "prepend": 4, "cas": 4}[words[0]]
	if at == 0 || at >= len(words) {
		return 0
	}
	size, _ := strconv.Atoi(words[at])
	return size + len("\r\n")
}
