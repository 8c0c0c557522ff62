package memcache

import (
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// finding is what a scan made of a reply.
type finding struct {
	err          error
	done, failed bool
	length       int
	hits, misses int
	sizes        []int
}

// expect readies an exchange for the keys, or for a status line if there are none.
func expect(x *protocol.Exchange, keys string) {
	x.Expect(protocol.Single)
	if keys != "" {
		x.Expect(protocol.NamedItems)
	}
	for key := range strings.FieldsSeq(keys) {
		x.AddKey([]byte(key))
	}
}

func scanAll(keys string, pieces ...string) finding {
	var (
		codec  = NewCodec(roomyLimits)
		x      protocol.Exchange
		held   []byte
		length int
	)
	expect(&x, keys)
	for _, piece := range pieces {
		held = append(held, piece...)
		n, done, err := codec.Scan(&x, held)
		held, length = held[n:], length+n
		if err != nil {
			return finding{err: err}
		}
		if done {
			return finding{nil, true, x.Failed, length, x.Hits, x.Misses, x.Sizes}
		}
	}
	return finding{length: length}
}

const itemA = "VALUE a 0 1\r\nx\r\n"

var scanCases = []struct {
	keys, reply string
	want        finding
}{
	{"", "STORED\r\nDELETED\r\n", finding{done: true, length: 8}},
	{"", "18446744073709551615\r\n", finding{done: true, length: 22}},
	{"", "VERSION 1.6.18\r\n", finding{err: errOutOfStep}},
	{"", "MN\r\n", finding{err: errOutOfStep}},
	{"", "SERVER_ERROR out of memory\r\n", finding{done: true, failed: true, length: 28}},
	{"", "CLIENT_ERROR cannot increment\r\n", finding{done: true, failed: true, length: 31}},
	{"", "STORED\r", finding{}},
	{"", "CLIENT_ERROR bad data chunk\r\n", finding{err: errOutOfStep}},
	{"", "ERROR\r\n", finding{err: errOutOfStep}},
	{"", "END\r\n", finding{err: errOutOfStep}},
	{"", "\r\n", finding{err: errOutOfStep}},
	{"", itemA, finding{err: errOutOfStep}},
	{"", "STORED\n", finding{err: errNoCRLF}},
	{"", strings.Repeat("x", maxReplyLine), finding{err: errLongLine}},

	{"a b", "END\r\nEND\r\n", finding{done: true, length: 5, misses: 2, sizes: []int{0, 0}}},
	{"ab a b a c", itemA + itemA + "END\r\n", finding{done: true, length: 37, hits: 2, misses: 3, sizes: []int{0, 16, 0, 16, 0}}},
	{"a", "VALUE a 7 5 99\r\nEND\r\n\r\nEND\r\n", finding{done: true, length: 28, hits: 1, sizes: []int{23}}},
	{"a", "VALUE a 0 0\r\n\r\nEND\r\n", finding{done: true, length: 20, hits: 1, sizes: []int{15}}},
	{"a", "VALUE a 0 1000000\r\nxyz", finding{length: 22}},
	{"a", "SERVER_ERROR busy\r\n", finding{done: true, failed: true, length: 19}},
	{"a b", itemA + "SERVER_ERROR busy\r\n", finding{err: errOutOfStep}},
	{"a", "ERROR\r\n", finding{err: errOutOfStep}},
	{"a", "STORED\r\n", finding{err: errOutOfStep}},
	{"ba", itemA, finding{err: errWrongKey}},
	{"a", itemA + itemA, finding{err: errWrongKey}},
	{"a b", "VALUE b 0 0\r\n\r\n" + itemA, finding{err: errWrongKey}},
	{"a", "VALUE a 0 1\r\nxy\n", finding{err: errNoCRLF}},
	{"a", "VALUE a 0 1\r\nx\ry", finding{err: errNoCRLF}},
	{"a", "VALUE a\r\n", finding{err: errBadValueLine}},
	{"a", "VALUE a 0 -1\r\n", finding{err: errBadValueLine}},
	{"a", "VALUE a 0 1x2\r\n", finding{err: errBadValueLine}},
	{"a", "VALUE a 0 9223372036854775807\r\n", finding{err: errBadValueLine}},
}

func TestScanAtEveryCut(t *testing.T) {
	for _, c := range scanCases {
		ways := [][]string{bytewise(c.reply)}
		for cut := range len(c.reply) {
			ways = append(ways, []string{c.reply[:cut], c.reply[cut:]})
		}
		for _, pieces := range ways {
			if got := scanAll(c.keys, pieces...); !errors.Is(got.err, c.want.err) || !reflect.DeepEqual(got, c.want) {
				t.Errorf("keys %q, reply %q:\n got %+v\nwant %+v", c.keys, pieces, got, c.want)
				break
			}
		}
	}
}

func TestScanAllocatesNothing(t *testing.T) {
	codec := NewCodec(roomyLimits)
	for keys, reply := range map[string]string{"": "STORED\r\n", "b a c": itemA + "END\r\n"} {
		var x protocol.Exchange
		in := []byte(reply)
		allocs := testing.AllocsPerRun(100, func() {
			expect(&x, keys)
			if _, done, err := codec.Scan(&x, in); !done {
				t.Fatalf("%q is unfinished: %v", reply, err)
			}
		})
		if allocs != 0 {
			t.Errorf("%q: %v allocations", reply, allocs)
		}
	}
}

func FuzzScan(f *testing.F) {
	for _, c := range scanCases {
		f.Add(c.keys, c.reply)
	}
	f.Fuzz(func(t *testing.T, keys, reply string) {
		whole := scanAll(keys, reply)
		if cut := scanAll(keys, bytewise(reply)...); !reflect.DeepEqual(cut, whole) {
			t.Fatalf("whole %+v\nbytewise %+v", whole, cut)
		}
		if keys == "" || !whole.done || whole.failed {
			return
		}
		// Sizes must cut the reply into each key's own item, and END.
		names, rest := strings.Fields(keys), reply[:whole.length]
		if len(whole.sizes) != len(names) {
			t.Fatalf("%d sizes for %d keys", len(whole.sizes), len(names))
		}
		for i, size := range whole.sizes {
			if size > 0 && !strings.HasPrefix(rest[:size], "VALUE "+names[i]+" ") {
				t.Fatalf("key %q is given %q", names[i], rest[:size])
			}
			rest = rest[size:]
		}
		if rest != "END\r\n" {
			t.Fatalf("%q follows the items", rest)
		}
	})
}
