//go:build linux && !portable

package netloop

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// batchingLoop has io_uring, unless this system forbids it or is too old.
func batchingLoop(t *testing.T) *Loop {
	t.Helper()
	loop := startLoop(t)
	var err error
	loop.Call(func() { err = loop.ShareSystemCalls() })
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EINVAL) {
		t.Logf("testing without io_uring: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	return loop
}

// echoTogether has more clients than fit a batch become ready in one iteration.
// The last resets its connection.
func echoTogether(t *testing.T, loop *Loop) {
	t.Helper()
	var clients []halfCloser
	var echoes []*lineEcho
	for range 2*batchSize + 2 {
		client, echo := dialEcho(t, loop, 0)
		clients, echoes = append(clients, client), append(echoes, echo)
	}
	last := len(clients) - 1
	loop.Call(func() {
		for _, client := range clients {
			_, _ = client.Write([]byte("first\n"))
		}
		_ = clients[last].(interface{ SetLinger(int) error }).SetLinger(0)
		_ = clients[last].Close()
	})
	var running sync.WaitGroup
	for i, client := range clients[:last] {
		random := rand.New(rand.NewPCG(uint64(i), 7))
		var sent []byte
		for range 100 {
			sent = append(append(sent, bytes.Repeat([]byte{'A' + byte(i)}, random.IntN(1<<random.IntN(19)))...), '\n')
		}
		running.Go(func() {
			_, _ = client.Write(sent)
			_ = client.CloseWrite()
		})
		running.Go(func() {
			if got, err := io.ReadAll(client); err != nil || string(got) != "first\n"+string(sent) {
				t.Errorf("client %d got %d bytes for its %d, error %v", i, len(got), len("first\n")+len(sent), err)
			}
		})
	}
	running.Wait()
	if err := <-echoes[last].closed; err == nil {
		t.Error("a reset passed for a clean close")
	}
}

func TestBatchedClientsEachGetTheirOwnBytes(t *testing.T) {
	loop := batchingLoop(t)
	echoTogether(t, loop)
	loop.Call(func() {
		if u := loop.batch.uring; u != nil && u.cqHead.Load() < 4*batchSize {
			t.Errorf("only %d transfers went through io_uring", u.cqHead.Load())
		}
	})
}

func TestTransfersThatIOURingRefusesAreMadeOneByOne(t *testing.T) {
	loop := batchingLoop(t)
	loop.Call(func() {
		if u := loop.batch.uring; u != nil {
			_ = unix.Close(u.fd)
			u.fd = -1
		}
	})
	echoTogether(t, loop)
}

// script is a handler made of functions.
type script struct {
	receive    func(in []byte) int
	inputEnded func()
}

func (s script) Receive(in []byte) int { return s.receive(in) }
func (s script) InputEnded()           { s.inputEnded() }
func (script) Sent(int)                {}
func (script) Closed(error)            {}

func TestHeldInputComesBeforeAnEndReadInTheSameBatch(t *testing.T) {
	loop := batchingLoop(t)
	server, serverSide := dialEcho(t, loop, 0)
	client, clientSide := dialEcho(t, loop, 0)
	events := make(chan string, 3)
	answered := false
	loop.Call(func() {
		serverSide.conn.handler = script{inputEnded: func() {}, receive: func(in []byte) int {
			answered = true
			clientSide.conn.Resume()
			return len(in)
		}}
		clientSide.conn.handler = script{inputEnded: func() { events <- "ended" }, receive: func(in []byte) int {
			if !answered {
				events <- "held"
				return 0
			}
			events <- "taken"
			return len(in)
		}}
	})
	_, _ = client.Write([]byte("request"))
	<-events
	loop.Call(func() {
		_, _ = server.Write([]byte("reply"))
		_ = client.CloseWrite()
	})
	if first := <-events; first != "taken" {
		t.Fatalf("the input %s before the rest of it was offered again", first)
	}
	<-events
}
