package proxy

import (
	"testing"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
)

func TestTrimsFollowClientsAndNotHeartbeats(t *testing.T) {
	p, err := New(Options{Threads: 1, Limits: config.Limits{ProcessBuffer: 1 << 30}, Log: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = p.Shutdown(t.Context()) })
	w := p.workers[0]
	buffer := func(size int) {
		queue := w.loop.Arena.NewSendQueue()
		queue.Append(make([]byte, size))
		queue.Reset()
	}
	for _, c := range []struct {
		name  string
		use   func()
		trims bool
	}{
		{"a heartbeat", func() { buffer(14) }, false},
		{"a request", func() { buffer(14); w.recycle(w.newRequest()) }, true},
		{"a large push", func() { buffer(2 * restingSpare) }, true},
	} {
		w.loop.Call(func() {
			c.use()
			trims := 0
			for w.watchMemory(); w.memory.trim.IsSet() && trims < 5; w.watchMemory() {
				w.loop.Cancel(&w.memory.trim)
				w.trimMemory()
				trims++
			}
			if (trims > 0) != c.trims || trims > 2 || len(w.spare.requests) > 0 {
				t.Errorf("after %s: %d trims, which left %d requests", c.name, trims, len(w.spare.requests))
			}
		})
	}
}
