//go:build linux

package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

const readPercent = 90

// A workload is a mix of reads and single-key writes over keys that all exist at first.
type workload struct {
	name        string
	pipeline    int // requests that a connection sends before it reads
	keysPerRead int
	valueSize   int
	keys        int
	connections int // 0 for -connections
	hotPercent  int // of reads that start with key 0, which the mix never writes
	only        only
	servers     int     // 0 for backendCount
	shape       *shape  // nil for the even mix of reads and writes
	floor       float64 // the least that the best peer's CPU should be, over ours
}

// only narrows a workload to one half of the mix.
type only uint8

const (
	onlyReads only = iota + 1
	onlyWrites
)

var (
	plain       = workload{name: "plain", pipeline: 1, keysPerRead: 1, valueSize: 100, keys: 10_000, floor: 1.6}
	pipeline16  = workload{name: "pipeline16", pipeline: 16, keysPerRead: 1, valueSize: 100, keys: 10_000, floor: 2.1}
	get20       = workload{name: "get20", pipeline: 1, keysPerRead: 20, valueSize: 100, keys: 10_000, floor: 2.2}
	largeValues = workload{name: "16KiB", pipeline: 1, keysPerRead: 1, valueSize: 16 << 10, keys: 1000, floor: 1.4}
	fewClients  = workload{name: "4clients", pipeline: 1, keysPerRead: 1, valueSize: 100, keys: 10_000, connections: 4, floor: 1.15}
	manyServers = workload{name: "40servers", pipeline: 1, keysPerRead: 1, valueSize: 100, keys: 10_000, servers: 40, floor: 1.3}

	workloads = append([]workload{plain, pipeline16, get20, largeValues, fewClients, manyServers}, shapes...)
)

// basic returns those of the workloads that have the usual mix, clients and servers.
func basic(all []workload) []workload {
	return slices.DeleteFunc(slices.Clone(all), func(w workload) bool { return !w.isBasic() })
}

func (w workload) isBasic() bool { return w.shape == nil && w.servers == 0 && w.connections == 0 }

func (w workload) String() string { return w.name }

// text is part of a request, with the part of the reply that it draws.
type text struct{ request, reply string }

// A dialect spells requests and their replies in one protocol. It shares no code
// with the proxy, so that a fault there cannot hide itself.
type dialect struct {
	name    string
	backend func(addr string, args ...string) localserver.Spec

	write func(key, value string) text
	// A read is its head, an item for each key, and its tail.
	readHead func(keys int) text
	readItem func(key, value string) text
	readTail text

	// count asks a backend for its number of keys; the reply is a format for one line.
	count text
}

func (d dialect) String() string { return d.name }

var dialects = []dialect{
	{
		name:    "redis",
		backend: localserver.Redis,
		write: func(key, value string) text {
			return text{"*3\r\n" + bulk("SET") + bulk(key) + bulk(value), "+OK\r\n"}
		},
		readHead: func(keys int) text {
			if keys == 1 {
				return text{request: "*2\r\n" + bulk("GET")}
			}
			return text{fmt.Sprintf("*%d\r\n", keys+1) + bulk("MGET"), fmt.Sprintf("*%d\r\n", keys)}
		},
		readItem: func(key, value string) text { return text{bulk(key), bulk(value)} },
		count:    text{"DBSIZE\r\n", ":%d"},
	},
	{
		name: "memcached",
		backend: func(addr string, args ...string) localserver.Spec {
			// The default limit would evict some of a million keys.
			return localserver.Memcached(addr, append(args, "-m", "4096")...)
		},
		write: func(key, value string) text {
			return text{fmt.Sprintf("set %s 0 0 %d\r\n%s\r\n", key, len(value), value), "STORED\r\n"}
		},
		readHead: func(int) text { return text{request: "get"} },
		readItem: func(key, value string) text {
			return text{" " + key, fmt.Sprintf("VALUE %s 0 %d\r\n%s\r\n", key, len(value), value)}
		},
		readTail: text{"\r\n", "END\r\n"},
		count:    text{"stats\r\n", "STAT curr_items %d"},
	},
}

func bulk(s string) string { return fmt.Sprintf("$%d\r\n%s\r\n", len(s), s) }

// A script holds a workload ready-spelled. Every key has its own value, which
// writes store again, so each reply is known to the byte beforehand.
type script struct {
	workload
	readHead, readTail text
	readItems, writes  []text       // by key
	shaped             *shapeScript // in place of those, for a shape
}

func newScript(d dialect, w workload) *script {
	if w.shape != nil {
		return &script{workload: w, shaped: newShapeScript(d, w)}
	}
	s := &script{workload: w, readHead: d.readHead(w.keysPerRead), readTail: d.readTail}
	for i := range w.keys {
		key, value := item(i, w.valueSize)
		s.readItems = append(s.readItems, d.readItem(key, value))
		s.writes = append(s.writes, d.write(key, value))
	}
	return s
}

func keyName(number int) string { return fmt.Sprintf("key:%08d", number) }

func item(number, valueSize int) (key, value string) {
	key = keyName(number)
	return key, strings.Repeat(key, valueSize/len(key)+1)[:valueSize]
}

// A batch is what one connection sends at once, and must get back.
type batch struct {
	requests, replies []byte
	queries           []*query // in place of replies that cannot be known beforehand
}

func (b *batch) add(t text) {
	b.requests = append(b.requests, t.request...)
	b.replies = append(b.replies, t.reply...)
}

// A source fills an empty batch, or leaves it empty when the load is over.
type source func(*batch)

// populate writes every key once.
func (s *script) populate() source {
	if s.shaped != nil {
		return s.shaped.populate()
	}
	left := s.writes
	return func(b *batch) {
		if len(left) > 0 {
			b.add(left[0])
			left = left[1:]
		}
	}
}

// mix draws the workload's requests without end, the same ones for the same seed.
func (s *script) mix(seed uint64) source {
	if s.shaped != nil {
		return s.shaped.mix(seed)
	}
	random := rand.New(rand.NewPCG(seed, 0))
	return func(b *batch) {
		for range s.pipeline {
			key := random.IntN(s.keys)
			if random.IntN(100) >= readPercent && s.only != onlyReads || s.only == onlyWrites {
				b.add(s.writes[max(key, 1)])
				continue
			}
			if random.IntN(100) < s.hotPercent {
				key = 0
			}
			b.add(s.readHead)
			for range s.keysPerRead {
				b.add(s.readItems[key])
				// Steps too short to come full circle keep one read's keys distinct.
				key = (key + 1 + random.IntN(s.keys/s.keysPerRead)) % s.keys
			}
			b.add(s.readTail)
		}
	}
}
