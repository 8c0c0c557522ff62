package commands

import (
	"bytes"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// forever leaves a time.Duration room for sums.
	forever = 50 * 365 * 24 * time.Hour
	// shortestBlock stays clear of 1 ms, which Redis 7.0 rounds down to no limit.
	shortestBlock = 2 * time.Millisecond
	// serverTick is how late an idle Redis may notice a timeout, at its lowest hz.
	serverTick = time.Second
)

// blockingCommand is a copy of a client's request that can be sent many times.
type blockingCommand struct {
	command    *protocol.Command
	args       [][]byte
	keys       [][]byte
	timeoutAt  int           // in args
	limit      time.Duration // as asked
	understood bool          // if not, the timeout is the server's to judge
	began      time.Duration
	ticket     uint64 // its place in the order of the process's blocking commands

	mayBeCached bool
}

// timeoutPosition returns where a blocking command has its timeout, or 0 for
// another command.
func timeoutPosition(req *protocol.Request) (at int) {
	switch req.Command.Name {
	case "blpop", "brpop", "brpoplpush", "blmove", "bzpopmin", "bzpopmax":
		return len(req.Args) - 1
	case "blmpop", "bzmpop":
		return 1
	case "xread", "xreadgroup":
		for i := 1; i < len(req.Args); i++ {
			option, _, _ := bytes.Cut(req.Args[i], []byte{0}) // as Redis compares options
			switch string(bytes.ToLower(option)) {
			case "group":
				i += 2
			case "block":
				i++
				at = min(i, len(req.Args)-1)
			case "streams":
				return at
			}
		}
	}
	return at
}

func newBlockingCommand(req *protocol.Request, timeoutAt int, now time.Duration) *blockingCommand {
	b := &blockingCommand{command: req.Command, args: cloneWords(req.Args), keys: cloneWords(req.Keys), timeoutAt: timeoutAt, limit: forever, began: now}
	word := string(b.args[timeoutAt])
	seconds, err := strconv.ParseFloat(word, 64)
	if b.readsStreams() {
		var milliseconds int64
		milliseconds, err = strconv.ParseInt(word, 10, 64)
		seconds = float64(milliseconds) / 1000
	}
	if b.understood = err == nil && seconds >= 0 && seconds < forever.Seconds(); b.understood && seconds > 0 {
		b.limit = time.Duration(seconds * float64(time.Second))
	}
	return b
}

func cloneWords(words [][]byte) [][]byte {
	clones := make([][]byte, len(words))
	for i, word := range words {
		clones[i] = bytes.Clone(word)
	}
	return clones
}

func (b *blockingCommand) readsStreams() bool {
	return b.command.Name == "xread" || b.command.Name == "xreadgroup"
}

func (b *blockingCommand) left(now time.Duration) time.Duration { return b.limit - (now - b.began) }

// request returns the command with the time that it has left, and that time.
func (b *blockingCommand) request(now time.Duration, leaving bool) (*protocol.Request, time.Duration) {
	left := max(b.left(now), shortestBlock)
	if leaving {
		left = shortestBlock
	}
	args := b.args
	if b.understood && (leaving || b.limit < forever && (now > b.began || b.limit < shortestBlock)) {
		args = slices.Clone(args)
		if b.readsStreams() {
			args[b.timeoutAt] = strconv.AppendInt(nil, (left + time.Millisecond - 1).Milliseconds(), 10)
		} else {
			args[b.timeoutAt] = strconv.AppendFloat(nil, left.Seconds(), 'f', -1, 64)
		}
	}
	return &protocol.Request{Command: b.command, Args: args, Keys: b.keys, Wire: bulkArray(args...)}, left
}

var xrevrange = &protocol.Command{Name: "xrevrange"}

// pinStreamEnds replaces each $ of an XREAD by the ID that it stands for now. Sent
// again later, $ would skip what was added in between.
func (b *blockingCommand) pinStreamEnds(c *Client, done func(failure *stage.Result)) {
	var failure *stage.Result
	steps := newCountdown(func() { done(failure) })
	ids := b.args[len(b.args)-len(b.keys):]
	for i, key := range b.keys {
		if b.command.Name != "xread" || string(ids[i]) != "$" {
			continue
		}
		steps.add()
		wire := bulkArray([]byte("XREVRANGE"), key, []byte("+"), []byte("-"), []byte("COUNT"), []byte("1"))
		c.Run(&protocol.Request{Command: xrevrange, Keys: b.keys[i : i+1], Wire: wire}, c.Client(), func(result stage.Result) {
			if !succeeded(result) {
				failure = retained(result)
			} else {
				ids[i] = newestID(result.Reply)
			}
			steps.end()
		})
	}
	steps.end()
}

func newestID(entries []byte) []byte {
	for _, entry := range elementsOf(entries) {
		if fields := elementsOf(entry); len(fields) > 0 {
			return bytes.Clone(scalarOf(fields[0]))
		}
	}
	return []byte("0-0")
}
