package netloop

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"io"
	"math/rand/v2"
	"net"
	"net/http/httptest"
	"slices"
	"testing"
	"time"
)

type noOwner struct{}

func (noOwner) EndIteration(int, time.Duration) time.Duration { return 0 }

func startLoop(t *testing.T) *Loop {
	t.Helper()
	loop, err := New()
	if err != nil {
		t.Fatal(err)
	}
	go loop.Run(noOwner{})
	t.Cleanup(loop.Stop)
	return loop
}

// lineEcho returns whole lines, pausing after each, and finishes at "quit".
type lineEcho struct {
	conn   *Conn
	closed chan error
}

func (e *lineEcho) Receive(in []byte) int {
	line := in[:bytes.IndexByte(in, '\n')+1]
	e.conn.Out.Append(line)
	e.conn.Flush()
	if string(line) == "quit\n" {
		e.conn.Finish()
	} else if len(line) > 0 {
		e.conn.Pause()
	}
	return len(line)
}

func (e *lineEcho) Sent(int)         { e.conn.Resume() }
func (e *lineEcho) InputEnded()      { e.conn.Finish() }
func (e *lineEcho) Closed(err error) { e.closed <- err }

type halfCloser interface {
	net.Conn
	CloseWrite() error
}

// withEcho runs a test over a plain connection and over each version of TLS.
func withEcho(t *testing.T, test func(*testing.T, halfCloser, *lineEcho)) {
	for name, version := range map[string]uint16{"plain": 0, "TLS 1.2": tls.VersionTLS12, "TLS 1.3": tls.VersionTLS13} {
		t.Run(name, func(t *testing.T) {
			client, echo := dialEcho(t, startLoop(t), version)
			test(t, client, echo)
		})
	}
}

func secureBoth(t *testing.T, client, accepted net.Conn, version uint16) (halfCloser, net.Conn) {
	t.Helper()
	lender := httptest.NewTLSServer(nil) // of a certificate
	lender.Close()
	roots := x509.NewCertPool()
	roots.AddCert(lender.Certificate())
	secure := tls.Client(client, &tls.Config{RootCAs: roots, ServerName: "example.com", MinVersion: version, MaxVersion: version})
	go func() { _ = secure.HandshakeContext(t.Context()) }() // a failure shows on both sides
	accepted, err := Secure(t.Context(), accepted, tls.Server, lender.TLS)
	if err != nil {
		t.Fatal(err)
	}
	return secure, accepted
}

func dialEcho(t *testing.T, loop *Loop, tlsVersion uint16) (halfCloser, *lineEcho) {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = listener.Close() }()
	var client halfCloser
	client, err = net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(listener.Addr().(*net.TCPAddr).AddrPort()))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	_ = client.SetDeadline(time.Now().Add(time.Minute))
	accepted, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	if tlsVersion != 0 {
		client, accepted = secureBoth(t, client, accepted, tlsVersion)
	}
	socket, err := Detach(accepted)
	if err != nil {
		t.Fatal(err)
	}
	echo := &lineEcho{closed: make(chan error, 1)}
	loop.Call(func() { echo.conn, err = loop.Attach(socket, echo) })
	if err != nil {
		t.Fatal(err)
	}
	return client, echo
}

func TestEveryByteSurvivesPausesAndAHalfClose(t *testing.T) { withEcho(t, echoEveryByte) }

func echoEveryByte(t *testing.T, client halfCloser, echo *lineEcho) {
	random := rand.New(rand.NewPCG(5, 6))
	var sent []byte
	for i := range 200 {
		sent = append(append(sent, bytes.Repeat([]byte{'a' + byte(i%26)}, random.IntN(1<<random.IntN(21)))...), '\n')
	}
	go func() {
		_, _ = client.Write(sent)
		_ = client.CloseWrite()
	}()
	got, err := io.ReadAll(client)
	if err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("got %d of %d bytes, error %v", len(got), len(sent), err)
	}
	if err := <-echo.closed; err != nil {
		t.Errorf("closed with %v", err)
	}
}

func TestFinishDeliversOutputDespiteUnreadInput(t *testing.T) { withEcho(t, quitEarly) }

func quitEarly(t *testing.T, client halfCloser, echo *lineEcho) {
	if _, err := client.Write(append([]byte("quit\n"), make([]byte, 1<<20)...)); err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(client); err != nil || string(got) != "quit\n" {
		t.Fatalf("got %q, error %v", got, err)
	}
	<-echo.closed // though the client never closes
}

func TestTimersFireInOrderUnlessCancelled(t *testing.T) {
	loop := startLoop(t)
	fired := make(chan int, 4)
	loop.Call(func() {
		var timers [4]Timer
		for i := range timers {
			timers[i].Fire = func() { fired <- i }
			loop.Schedule(&timers[i], loop.Now()+time.Duration(i+1)*time.Millisecond)
		}
		loop.Cancel(&timers[1])
		loop.ScheduleBy(&timers[3], loop.Now())
		loop.ScheduleBy(&timers[0], loop.Now()+time.Hour)
	})
	if got := []int{<-fired, <-fired, <-fired}; !slices.Equal(got, []int{3, 0, 2}) {
		t.Errorf("fired %v", got)
	}
}
