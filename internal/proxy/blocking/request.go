package blocking

import (
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// forever leaves a time.Duration room for sums.
	forever = 50 * 365 * 24 * time.Hour
	// shortestBlock stays clear of 1 ms, which Redis 7.0 rounds down to no limit.
	shortestBlock = 2 * time.Millisecond
)

// request is a client's request, which may be sent many times.
type request struct {
	*protocol.Request
	timeoutAt  int           // in Args
	limit      time.Duration // as asked
	understood bool          // if not, the timeout is the server's to judge
	began      time.Duration
	ticket     uint64 // its place in the order of the process's blocking commands
}

func newRequest(req *protocol.Request, now time.Duration, ticket uint64) *request {
	r := &request{ticket: ticket, Request: req, timeoutAt: resp.TimeoutAt(req), limit: forever, began: now}
	word := string(r.Args[r.timeoutAt])
	seconds, err := strconv.ParseFloat(word, 64)
	if r.readsStreams() {
		var milliseconds int64
		milliseconds, err = strconv.ParseInt(word, 10, 64)
		seconds = float64(milliseconds) / 1000
	}
	if r.understood = err == nil && seconds >= 0 && seconds < forever.Seconds(); r.understood && seconds > 0 {
		r.limit = time.Duration(seconds * float64(time.Second))
	}
	return r
}

func (r *request) readsStreams() bool { return r.Command.Verb == verb.ReadStreams }

func (r *request) left(now time.Duration) time.Duration { return r.limit - (now - r.began) }

// shortened returns the request with the time that it has left, and that time.
func (r *request) shortened(now time.Duration, leaving bool) (*protocol.Request, time.Duration) {
	left := max(r.left(now), shortestBlock)
	if leaving {
		left = shortestBlock
	}
	args := r.Args
	if r.understood && (leaving || r.limit < forever && (now > r.began || r.limit < shortestBlock)) {
		args = slices.Clone(args)
		if r.readsStreams() {
			args[r.timeoutAt] = strconv.AppendInt(nil, (left + time.Millisecond - 1).Milliseconds(), 10)
		} else {
			args[r.timeoutAt] = strconv.AppendFloat(nil, left.Seconds(), 'f', -1, 64)
		}
	}
	return &protocol.Request{Command: r.Command, Args: args, Keys: r.Keys, Wire: command.Array(args...)}, left
}

var xrevrange = &protocol.Command{Name: "xrevrange"}

// pinStreamEnds replaces each $ of an XREAD by the ID that it stands for now. Sent
// again later, $ would skip what was added in between.
func (b *Blocker) pinStreamEnds() (failure *stage.Result) {
	r := b.request
	if !r.readsStreams() || r.Command.Is(protocol.Write) {
		return nil
	}
	ids := r.Args[len(r.Args)-len(r.Keys):]
	newest, failure := command.Values(b.task.All(len(ids), func(i int, done stage.Done) {
		if string(ids[i]) != "$" {
			done(stage.Result{})
			return
		}
		wire := command.Array("XREVRANGE", string(r.Keys[i]), "+", "-", "COUNT", "1")
		b.Run(&protocol.Request{Command: xrevrange, Keys: r.Keys[i : i+1], Wire: wire}, b.Client(), done)
	}))
	for i, entries := range newest {
		if entries != nil {
			ids[i] = firstID(entries)
		}
	}
	return failure
}

func firstID(entries resp.Value) []byte {
	for _, entry := range entries.Items() {
		if fields := entry.Items(); len(fields) > 0 {
			return fields[0].Bytes()
		}
	}
	return []byte("0-0")
}
