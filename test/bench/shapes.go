//go:build linux

package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
)

// A shape is the traffic of one of Twitter's production clusters, by the statistics
// in github.com/twitter/cache-trace (CC-BY 4.0): its skew, sizes and commands. The
// number of keys is ours, and every command draws from them by the same law.
type shape struct {
	exponent float64 // of Zipf's law
	keySize  int
	percents [operations]int
}

type operation uint8

const (
	opGet operation = iota
	opGets
	opSet
	opAdd
	opCAS
	opDelete
	opIncr
	operations
)

var shapes = []workload{
	shaped(52, 100_000, 273, shape{1.21, 20, [operations]int{opGet: 91, opAdd: 4, opGets: 2, opCAS: 2}}),
	shaped(18, 100_000, 37, shape{2.10, 18, [operations]int{opGet: 96, opAdd: 1, opGets: 1, opCAS: 1}}),
	shaped(8, 5000, 9497, shape{1.74, 23, [operations]int{opGet: 50, opSet: 50}}),
	shaped(14, 100_000, 414, shape{1.30, 96, [operations]int{opGet: 65, opDelete: 22, opSet: 13}}),
	shaped(23, 50_000, 224, shape{0.27, 35, [operations]int{opGet: 36, opSet: 31, opIncr: 30, opDelete: 2}}),
	shaped(37, 10_000, 20_134, shape{0.43, 72, [operations]int{opGet: 63, opSet: 37}}),
}

func shaped(cluster, keys, valueSize int, s shape) workload {
	return workload{name: fmt.Sprint("cluster", cluster), pipeline: 1, keysPerRead: 1, valueSize: valueSize, keys: keys, shape: &s, floor: 1.4}
}

// An exchange is a request and the replies that it may draw: # stands for a number.
// They are formats of the key, the value, and the lengths of those.
type exchange struct {
	request, reply string
	ifAbsent       string // the reply if the key has been deleted
	otherwise      string // one more that is always right
}

const (
	redisKey   = "$%[3]d\r\n%[1]s\r\n"
	redisValue = "$%[4]d\r\n%[2]s\r\n"
	redisNil   = "$-1\r\n"
)

var exchanges = map[string][operations]exchange{
	// Redis has no tokens, so a swap is a set of a key that exists.
	"redis": {
		opGet:    {request: "*2\r\n$3\r\nGET\r\n" + redisKey, reply: redisValue, ifAbsent: redisNil},
		opGets:   {request: "*2\r\n$3\r\nGET\r\n" + redisKey, reply: redisValue, ifAbsent: redisNil},
		opSet:    {request: "*3\r\n$3\r\nSET\r\n" + redisKey + redisValue, reply: "+OK\r\n"},
		opAdd:    {request: "*4\r\n$3\r\nSET\r\n" + redisKey + redisValue + "$2\r\nNX\r\n", reply: redisNil, ifAbsent: "+OK\r\n"},
		opCAS:    {request: "*4\r\n$3\r\nSET\r\n" + redisKey + redisValue + "$2\r\nXX\r\n", reply: "+OK\r\n", ifAbsent: redisNil},
		opDelete: {request: "*2\r\n$3\r\nDEL\r\n" + redisKey, reply: ":1\r\n", ifAbsent: ":0\r\n"},
		opIncr:   {request: "*2\r\n$4\r\nINCR\r\n" + redisKey, reply: ":#\r\n"},
	},
	// The load keeps no tokens, so nearly every swap loses.
	"memcached": {
		opGet:    {request: "get %[1]s\r\n", reply: "VALUE %[1]s 0 %[4]d\r\n%[2]s\r\nEND\r\n", ifAbsent: "END\r\n"},
		opGets:   {request: "gets %[1]s\r\n", reply: "VALUE %[1]s 0 %[4]d #\r\n%[2]s\r\nEND\r\n", ifAbsent: "END\r\n"},
		opSet:    {request: "set %[1]s 0 0 %[4]d\r\n%[2]s\r\n", reply: "STORED\r\n"},
		opAdd:    {request: "add %[1]s 0 0 %[4]d\r\n%[2]s\r\n", reply: "NOT_STORED\r\n", ifAbsent: "STORED\r\n"},
		opCAS:    {request: "cas %[1]s 0 0 %[4]d 1\r\n%[2]s\r\n", reply: "EXISTS\r\n", ifAbsent: "NOT_FOUND\r\n", otherwise: "STORED\r\n"},
		opDelete: {request: "delete %[1]s\r\n", reply: "DELETED\r\n", ifAbsent: "NOT_FOUND\r\n"},
		opIncr:   {request: "incr %[1]s 1\r\n", reply: "#\r\n"},
	},
}

// A shapeScript spells a shape's requests as they are first drawn.
type shapeScript struct {
	workload
	exchanges  [operations]exchange
	cumulative []float64 // popularity, by key
	deck       []operation
	spelled    [operations][]*query // by key
}

// A query is a request, and the replies that would be right.
type query struct {
	request string
	replies []pattern
}

func newShapeScript(d dialect, w workload) *shapeScript {
	s := &shapeScript{workload: w, exchanges: exchanges[d.name]}
	sum := 0.0
	for rank := range w.keys {
		sum += math.Pow(float64(rank+1), -w.shape.exponent)
		s.cumulative = append(s.cumulative, sum)
	}
	for op, percent := range w.shape.percents {
		s.deck = append(s.deck, slices.Repeat([]operation{operation(op)}, percent)...)
		s.spelled[op] = make([]*query, w.keys)
	}
	return s
}

// item gives increments keys of their own, since they need numbers.
func (s *shapeScript) item(op operation, rank int) (key, value string) {
	// Names that differ only at the end would all fall on one of twemproxy's servers.
	name := fmt.Sprintf("%0*x", s.shape.keySize-2, uint64(rank+1)*0x9e3779b97f4a7c15)
	if op == opIncr {
		return "n:" + name, "0"
	}
	key = "k:" + name
	return key, strings.Repeat(key, s.valueSize/len(key)+1)[:s.valueSize]
}

func (s *shapeScript) spell(op operation, key, value string) *query {
	fill := func(format string) string {
		if !strings.Contains(format, "%") {
			return format
		}
		return fmt.Sprintf(format, key, value, len(key), len(value))
	}
	e := s.exchanges[op]
	if s.shape.percents[opDelete] == 0 {
		e.ifAbsent = ""
	}
	q := &query{request: fill(e.request)}
	for _, reply := range []string{e.reply, e.ifAbsent, e.otherwise} {
		if reply != "" {
			q.replies = append(q.replies, strings.Split(fill(reply), "#"))
		}
	}
	return q
}

func (s *shapeScript) populate() source {
	return everyKey(s.keys, func(b *batch, rank int) {
		for _, op := range []operation{opGet, opIncr} {
			if s.shape.percents[op] > 0 {
				key, value := s.item(op, rank)
				set := s.spell(opSet, key, value)
				b.add(text{set.request, set.replies[0][0]})
			}
		}
	})
}

func (s *shapeScript) mix(seed uint64) source {
	random := rand.New(rand.NewPCG(seed, 0))
	return func(b *batch) {
		for range s.pipeline {
			rank, _ := slices.BinarySearch(s.cumulative, random.Float64()*s.cumulative[s.keys-1])
			op := s.deck[random.IntN(len(s.deck))]
			q := &s.spelled[op][rank]
			if *q == nil {
				key, value := s.item(op, rank)
				*q = s.spell(op, key, value)
			}
			b.requests, b.queries = append(b.requests, (*q).request...), append(b.queries, *q)
		}
	}
}
