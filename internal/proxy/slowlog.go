package proxy

import (
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// loggedKeySize is how much of a key the slow log shows.
const loggedKeySize = 128

// SlowLog says which routed requests are logged. The zero value logs none.
type SlowLog struct {
	Threshold time.Duration
	HideKeys  bool
}

// A trace is what the slow log needs of a request, whose own bytes are gone by
// the time it proves slow. It is recycled with the request.
type trace struct {
	admitted time.Duration
	server   *serverRoute // of the part that was answered last
	keys     int
	keySize  int
	key      [loggedKeySize]byte // the start of the first
}

func (r *request) startTrace(req *protocol.Request) {
	if r.trace == nil {
		r.trace = new(trace)
	}
	t, w := r.trace, r.session.worker
	t.admitted, t.keys = w.loop.Now(), len(req.Keys)
	if t.keys > 0 {
		t.keySize = len(req.Keys[0])
		copy(t.key[:], req.Keys[0])
	}
}

func (r *request) endTrace() {
	s, t := r.session, r.trace
	w, server := s.worker, t.server
	t.server = nil // a spare request must not keep an old plan alive
	now := w.loop.Now()
	if now-r.since < w.slowLog.Threshold {
		return
	}
	line := w.log.Check(zap.WarnLevel, "slow request")
	if line == nil {
		return
	}
	fields := []zap.Field{
		zap.Duration("total", now-r.since), zap.Duration("queue", t.admitted-r.since), zap.Duration("backend", now-t.admitted),
		zap.String("command", r.command.Name), zap.Int("keys", t.keys), zap.Stringer("client", s.peer),
	}
	if server != nil {
		table := server.pool.table
		fields = append(fields, zap.String("pool", table.Name), zap.String("server", table.Servers[server.index].Name))
	}
	if t.keys > 0 && !w.slowLog.HideKeys {
		fields = append(fields, zap.String("key", t.printableKey()))
	}
	if r.failure != nil {
		fields = append(fields, zap.Stringer("failure", r.failure.Failure))
	}
	line.Write(fields...)
}

func (t *trace) printableKey() string {
	quoted := strconv.Quote(string(t.key[:min(t.keySize, loggedKeySize)]))
	key := quoted[1 : len(quoted)-1]
	if t.keySize > loggedKeySize {
		key += "..."
	}
	return key
}
