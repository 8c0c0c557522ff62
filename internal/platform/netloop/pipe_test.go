package netloop

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"
)

type guestOwner struct{}

func (guestOwner) EndIteration(int, time.Duration) time.Duration { return 0 }

// A bridge passes what one pipe sends on to another, and holds it back while that is full.
type bridge struct {
	conn  *Conn
	other *bridge
}

func (b *bridge) Receive(in []byte) int {
	if b.other.conn.Out.Len() >= pipeSize {
		b.conn.Pause()
		return 0
	}
	b.other.conn.Out.Append(in)
	b.other.conn.Flush()
	return len(in)
}

func (b *bridge) Sent(int)     { b.other.conn.Resume() }
func (b *bridge) InputEnded()  { b.other.conn.Finish() }
func (b *bridge) Closed(error) { b.other.conn.Finish() }

// bridged returns two connections that a guest loop joins.
func bridged() (near, far net.Conn, stop func(), err error) {
	loop, err := New()
	if err != nil {
		return nil, nil, nil, err
	}
	loop.BeGuest()
	go loop.Run(guestOwner{})
	a, b, pipes := &bridge{}, &bridge{}, [2]*Pipe{loop.NewPipe(), loop.NewPipe()}
	a.other, b.other = b, a
	loop.Call(func() {
		a.conn, _ = loop.Attach(pipes[0], a)
		b.conn, _ = loop.Attach(pipes[1], b)
	})
	return pipes[0].Conn("near"), pipes[1].Conn("far"), func() {
		loop.Call(func() { a.conn.Close(); b.conn.Close() })
		loop.Stop()
	}, nil
}

func startBridge(t *testing.T) (near, far net.Conn) {
	t.Helper()
	near, far, stop, err := bridged()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	return near, far
}

func TestPipeKeepsTheContractOfAConn(t *testing.T) {
	t.Parallel()
	nettest.TestConn(t, bridged)
}

func TestPipeHoldsAWriterBackAndLosesNothing(t *testing.T) {
	t.Parallel()
	near, far := startBridge(t)
	data := make([]byte, 32*pipeSize)
	for i := range data {
		data[i] = byte(i % 251)
	}
	_ = near.SetWriteDeadline(time.Now().Add(50 * time.Millisecond))
	n, err := near.Write(data)
	if !errors.Is(err, os.ErrDeadlineExceeded) || n > 6*pipeSize {
		t.Fatalf("with nobody reading, a write took %d bytes and gave %v", n, err)
	}
	_ = near.SetWriteDeadline(time.Time{})
	go func() {
		_, _ = near.Write(data[n:])
		_ = near.Close()
	}()
	if got, err := io.ReadAll(far); err != nil || !bytes.Equal(got, data) {
		t.Fatalf("read %d of %d bytes, or others (error: %v)", len(got), len(data), err)
	}
}

func TestAHealthCheckSeesUnreadInputAndTheEnd(t *testing.T) {
	t.Parallel()
	near, far := startBridge(t)
	check := func() (seen string, err error) {
		raw, _ := far.(syscall.Conn).SyscallConn()
		err = raw.Read(func(fd uintptr) bool {
			var next [1]byte
			n, _, _ := syscall.Recvfrom(int(fd), next[:], syscall.MSG_PEEK|syscall.MSG_DONTWAIT)
			seen = string(next[:max(n, 0)])
			return true
		})
		return seen, err
	}
	want := func(wantSeen string, wantErr error) {
		t.Helper()
		if seen, err := check(); seen != wantSeen || !errors.Is(err, wantErr) {
			t.Fatalf("the check saw %q and gave %v, want %q and %v", seen, err, wantSeen, wantErr)
		}
	}
	want("", nil)
	_, _ = near.Write([]byte("ab"))
	_, _ = far.Read(make([]byte, 1))
	want("b", nil)
	_ = near.Close()
	if rest, _ := io.ReadAll(far); string(rest) != "b" {
		t.Fatalf("after the check, %q was left to read", rest)
	}
	want("", io.EOF)
}

func TestPipeAllocatesNothing(t *testing.T) {
	near, far := startBridge(t)
	message := make([]byte, 100)
	allocations := testing.AllocsPerRun(200, func() {
		_ = far.SetReadDeadline(time.Now().Add(time.Minute))
		_, _ = near.Write(message)
		if _, err := io.ReadFull(far, message); err != nil {
			t.Fatal(err)
		}
	})
	if allocations > 0 {
		t.Errorf("a message took %v allocations", allocations)
	}
}
