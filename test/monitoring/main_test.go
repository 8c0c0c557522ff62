//go:build monitoring

// Package monitoring tests the status page in Chromium, and the dashboard and
// alerts in Prometheus. Run it with make test-monitoring.
package monitoring

import (
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// repeat sends the requests 20 times a second and ignores the replies, until stop
// is called, the test ends or five minutes have passed.
func repeat(t *testing.T, addr, requests string) (stop func()) {
	t.Helper()
	conn, err := net.Dial("tcp", addr)
	must(t, err)
	must(t, conn.SetDeadline(time.Now().Add(5*time.Minute)))
	var running sync.WaitGroup
	running.Go(func() { _, _ = io.Copy(io.Discard, conn) })
	running.Go(func() {
		for range time.Tick(50 * time.Millisecond) {
			if _, err := io.WriteString(conn, requests); err != nil {
				return
			}
		}
	})
	stop = func() {
		conn.Close()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// forKeys returns a Redis command for each of so many keys.
func forKeys(keys int, command string, args ...string) string {
	var requests strings.Builder
	for i := range keys {
		requests.WriteString(testbed.Command(append([]string{command, fmt.Sprint("item:", i)}, args...)...))
	}
	return requests.String()
}

func store(t *testing.T, addr string, keys int) {
	t.Helper()
	c := testbed.DialRedis(t, addr)
	c.Send(forKeys(keys, "SET", "value"))
	c.Expect(strings.Repeat("+OK\r\n", keys))
}
