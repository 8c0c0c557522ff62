package chaos

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A register is a key that is set and deleted. Most are seldom written, so that
// a sweep has to move them. A log is only appended to, so that one read shows every
// write it has had. Each round has logs of its own. A queue holds jobs, on Redis.
const (
	registers, busyRegisters = 240, 24
	logs                     = 16
	// Each queue begins a round with a backlog, so that a move has jobs to carry.
	queues, backlog = 8, 10

	clientsPerProxy = 4
	// meanRest between a client's pipelines sets the pace.
	meanRest = 40 * time.Millisecond
)

func register(i int) string       { return fmt.Sprint("key:", i) }
func logName(round, i int) string { return fmt.Sprint("log:", round, ":", i) }
func queueName(i int) string      { return fmt.Sprint("{queue", i, "}:") }
func isQueue(key string) bool     { return strings.HasSuffix(key, "}:") }
func isLog(key string) bool       { return strings.HasPrefix(key, "log:") }
func proxyName(i int) string      { return fmt.Sprint("p", i) }

// An op is what one request did to one key. A Write of a log is an append. A Write
// of a queue adds the job that its value names, and a Read takes one.
type op struct {
	history.Op
	// pipeline and turn give the order in which one connection sent its ops.
	pipeline int64
	turn     int
	length   int    // of a Redis log after an append
	data     string // that came with a job
	// misfit is a reply that this request cannot have, or its absence.
	misfit string
}

// A request is one command: a read of any number of keys, or a change of one.
type request []op

// A load is the clients of a run, and their history.
type load struct {
	clock
	t        *testing.T
	protocol protocol.Name
	auditors []*client
	round    atomic.Int64
	serial   atomic.Int64
	stop     func()

	mu  sync.Mutex
	ops []op
}

func startLoad(t *testing.T, name protocol.Name, seed uint64, c clock, addrs []string) *load {
	l := &load{clock: c, t: t, protocol: name}
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	for i, addr := range addrs {
		newClient := func() *client { return &client{clock: c, protocol: name, addr: addr, via: proxyName(i)} }
		l.auditors = append(l.auditors, newClient())
		for j := range clientsPerProxy {
			random := rand.New(rand.NewPCG(seed, uint64(100+i*clientsPerProxy+j)))
			running.Go(func() { l.work(ctx, newClient(), random) })
		}
	}
	l.stop = func() {
		cancel()
		running.Wait()
		each(l.auditors, (*client).close)
	}
	t.Cleanup(l.stop)
	return l
}

// beginRound moves the hot key and starts new logs.
func (l *load) beginRound(number int) { l.round.Store(int64(number)) }

func (l *load) finish() []op {
	l.stop()
	return l.ops
}

func (l *load) work(ctx context.Context, c *client, random *rand.Rand) {
	defer c.close()
	for ctx.Err() == nil {
		var pipeline []request
		for range 1 + random.IntN(4) {
			pipeline = append(pipeline, l.choose(random)...)
		}
		rest := time.Duration(random.Int64N(int64(2 * meanRest)))
		if l.send(c, pipeline); c.conn == nil {
			rest += 10 * meanRest // a dead proxy fails at once
		}
		time.Sleep(rest)
	}
}

func (l *load) choose(random *rand.Rand) []request {
	round := int(l.round.Load())
	hot := register(round % busyRegisters) // so a key that cooled heats up again
	if round%4 == 3 {
		hot = logName(round, 0)
	}
	busy, other := register(random.IntN(busyRegisters)), register(random.IntN(registers))
	switch dice := random.IntN(100); {
	case dice < 6:
		return l.burst(register(busyRegisters), random)
	case dice < 42:
		return []request{read(hot)}
	case dice < 44:
		return []request{l.change(hot, random), read(hot)}
	case dice < 58:
		return []request{read(busy)}
	case dice < 64:
		return []request{read(slices.Compact(slices.Sorted(slices.Values([]string{other, hot, busy})))...)}
	case dice < 72:
		return []request{l.change(busy, random)}
	case dice < 76:
		return []request{l.change(busy, random), read(busy), l.change(busy, random)}
	case dice < 78:
		return []request{l.change(other, random)}
	case dice < 84 && l.protocol == protocol.Redis:
		queue := queueName(random.IntN(queues))
		return []request{l.write(queue), read(queue)}[random.IntN(2):][:1]
	case dice < 90:
		return []request{read(other)}
	}
	log := logName(round, 1+random.IntN(logs-1))
	return []request{l.write(log), read(log), l.write(log)}[:1+random.IntN(3)]
}

// burst keeps a key write-hot, so that its requests are combined.
func (l *load) burst(key string, random *rand.Rand) (requests []request) {
	for range 10 {
		if requests = append(requests, l.change(key, random)); random.IntN(3) == 0 {
			requests = append(requests, read(key))
		}
	}
	return requests
}

func read(keys ...string) (r request) {
	for _, key := range keys {
		r = append(r, op{Op: history.Op{Kind: history.Read, Key: key}})
	}
	return r
}

func (l *load) change(key string, random *rand.Rand) request {
	if !isLog(key) && random.IntN(6) == 0 {
		return request{{Op: history.Op{Kind: history.Delete, Key: key}}}
	}
	return l.write(key)
}

// write uses a value that no other write has. It ends in a separator for logs.
func (l *load) write(key string) request {
	return request{{Op: history.Op{Kind: history.Write, Key: key, Value: fmt.Sprint(l.serial.Add(1), ";")}}}
}

func (l *load) send(c *client, pipeline []request) {
	if !c.exchange(pipeline) {
		return
	}
	ops, id := slices.Concat(pipeline...), l.serial.Add(1)
	for i := range ops {
		ops[i].pipeline, ops[i].turn = id, i
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ops = append(l.ops, ops...)
}

// audit reads every key through every proxy, and runs every job that is waiting.
func (l *load) audit() {
	keys := append(allRegisters(), logsOf(int(l.round.Load()))...)
	for _, c := range l.auditors {
		l.insist(c, keys, func(key string) request { return read(key) })
	}
	for waiting := l.allQueues(); len(waiting) > 0; {
		var takes []request
		l.insist(l.auditor(), waiting, func(key string) request {
			takes = append(takes, read(key))
			return takes[len(takes)-1]
		})
		waiting = nil
		for _, r := range takes {
			if !r[0].Failed && r[0].Value != "" {
				waiting = append(waiting, r[0].Key)
			}
		}
	}
}

// refill writes every register, which ends every excuse for missing it, and gives each queue its backlog.
func (l *load) refill() {
	l.insist(l.auditor(), append(allRegisters(), slices.Repeat(l.allQueues(), backlog)...), l.write)
}

// discardLogs keeps moves from growing longer. No client reads those logs again, so it is not recorded.
func (l *load) discardLogs(round int) { l.auditor().exchange(deletes(logsOf(round))) }

func deletes(keys []string) (pipeline []request) {
	for _, key := range keys {
		pipeline = append(pipeline, request{{Op: history.Op{Kind: history.Delete, Key: key}}})
	}
	return pipeline
}

func (l *load) auditor() *client { return l.auditors[int(l.round.Load())%len(l.auditors)] }

// insist repeats a request for each key until it succeeds.
func (l *load) insist(c *client, keys []string, ask func(key string) request) {
	keys = slices.Clone(keys)
	testbed.Eventually(l.t, "a healed fleet to serve every key through "+c.via, func() bool {
		var pipeline []request
		for _, key := range keys {
			pipeline = append(pipeline, ask(key))
		}
		l.send(c, pipeline)
		keys = keys[:0]
		for _, r := range pipeline {
			if r[0].Failed {
				keys = append(keys, r[0].Key)
			}
		}
		return len(keys) == 0
	})
}

func allRegisters() (keys []string) {
	for i := range registers {
		keys = append(keys, register(i))
	}
	return keys
}

func logsOf(round int) (keys []string) {
	for i := range logs {
		keys = append(keys, logName(round, i))
	}
	return keys
}

func (l *load) allQueues() (keys []string) {
	for i := 0; i < queues && l.protocol == protocol.Redis; i++ {
		keys = append(keys, queueName(i))
	}
	return keys
}
