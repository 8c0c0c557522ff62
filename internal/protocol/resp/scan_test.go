package resp

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// expect readies x for a Single reply or, given keys, for Items.
func expect(x *protocol.Exchange, keys int) {
	x.Expect(protocol.Single)
	if keys > 0 {
		x.Shape, x.Keys = protocol.Items, keys
	}
}

// scanPieces scans a reply as it would arrive in the given pieces, and returns
// its length and a description of the outcome.
func scanPieces(t *testing.T, keys int, pieces ...string) (length int, outcome string) {
	t.Helper()
	codec := NewCodec(roomy)
	var x protocol.Exchange
	expect(&x, keys)
	held := ""
	for _, piece := range pieces {
		held += piece
		in := []byte(held)
		consumed, done, err := codec.Scan(&x, in)
		clear(in)
		length, held = length+consumed, held[consumed:]
		switch {
		case err != nil:
			return 0, "invalid"
		case done && x.Failed:
			return length, "failed"
		case done && keys == 0:
			return length, fmt.Sprintf("%d/%d count %d", x.Hits, x.Misses, x.Count)
		case done:
			sum := x.Head
			for _, size := range x.Sizes {
				sum += size
			}
			if sum != length || len(x.Sizes) != keys || x.Hits+x.Misses != keys {
				t.Fatalf("%+v does not describe %d items in %d bytes", x, keys, length)
			}
			return length, fmt.Sprintf("%d/%d %d+%v", x.Hits, x.Misses, x.Head, x.Sizes)
		case len(held) >= maxNumberLine:
			t.Fatalf("left %q unconsumed", held)
		}
	}
	return 0, "unfinished"
}

const (
	hit  = "1/0 count 0"
	miss = "0/1 count 0"
)

var scanCases = []struct {
	reply string
	keys  int
	want  string
}{
	{"+OK\r\n", 0, hit},
	{"+\r\n", 0, hit},
	{"+a\nb\rc\r\r\n", 0, hit},
	{"-ERR no\r\n", 0, "failed"},
	{":42\r\n", 0, "1/0 count 42"},
	{":-9223372036854775808\r\n", 0, "1/0 count -9223372036854775808"},
	{"$0\r\n\r\n", 0, hit},
	{"$5\r\n\r\n$-1\r\n", 0, hit},
	{"$-1\r\n", 0, miss},
	{"*-1\r\n", 0, miss},
	{"*0\r\n", 0, hit},
	{"*5\r\n:1\r\n*2\r\n:2\r\n*0\r\n$-1\r\n+OK\r\n-E x\r\n", 0, hit},
	{"_\r\n", 0, miss},
	{"!2\r\nno\r\n", 0, "failed"},
	{"%2\r\n,1.5\r\n#t\r\n(123456789012345678901234567890\r\n~1\r\n=5\r\ntxt:a\r\n", 0, hit},
	{"|1\r\n+a\r\n:1\r\n*2\r\n|1\r\n+b\r\n:2\r\n:3\r\n:4\r\n", 0, hit},

	{"*3\r\n$1\r\na\r\n$-1\r\n$0\r\n\r\n", 3, "2/1 4+[7 5 6]"},
	{"*2\r\n*1\r\n+a\r\n_\r\n", 2, "1/1 4+[8 3]"},
	{"-LOADING wait\r\n", 2, "failed"},
	{"*1\r\n$-1\r\n", 2, "invalid"},
	{"*-1\r\n", 2, "invalid"},
	{"+OK\r\n", 1, "invalid"},

	{"END\r\n", 0, "invalid"},
	{">1\r\n+a\r\n", 0, "invalid"},
	{"$1\r\nab\r\n", 0, "invalid"},
	{"$1\r\na\rx", 0, "invalid"},
	{"$-2\r\n", 0, "invalid"},
	{"%-1\r\n", 0, "invalid"},
	{":1\n", 0, "invalid"},
	{"$9223372036854775807\r\n", 0, "invalid"},
	{"*2000000000000000000\r\n*2000000000000000000\r\n", 0, "invalid"},
	{":" + strings.Repeat("1", 30), 0, "invalid"},
}

func TestScanHoweverCut(t *testing.T) {
	for _, test := range scanCases {
		for _, pieces := range cuts(test.reply + "+next\r\n") {
			length, got := scanPieces(t, test.keys, pieces...)
			if got != test.want || got != "invalid" && length != len(test.reply) {
				t.Errorf("%q: %s after %d bytes, want %s after %d", pieces, got, length, test.want, len(test.reply))
				break
			}
		}
	}
}

func TestScanStreamsLongAndDeepReplies(t *testing.T) {
	long := strings.Repeat("x", 1<<20)
	for _, pieces := range [][]string{
		{"+", long, long, "\r\n"},
		{"$2097152\r\n", long, long, "\r\n"},
		{strings.Repeat("*1\r\n", 100_000), ":1\r\n"},
	} {
		if length, got := scanPieces(t, 0, pieces...); got != hit || length != len(strings.Join(pieces, "")) {
			t.Errorf("%.12q: %s after %d bytes", pieces[0], got, length)
		}
	}
}

func TestScanAllocatesNothing(t *testing.T) {
	codec := NewCodec(roomy)
	var x protocol.Exchange
	for _, test := range scanCases {
		in := []byte(test.reply)
		if test.want != "invalid" && testing.AllocsPerRun(20, func() {
			expect(&x, test.keys)
			if _, done, _ := codec.Scan(&x, in); !done {
				t.Fatalf("%q is not done", in)
			}
		}) != 0 {
			t.Errorf("%q allocates", in)
		}
	}
}

func FuzzScan(f *testing.F) {
	for _, test := range scanCases {
		f.Add(test.reply, uint8(test.keys), uint(len(test.reply)/2))
	}
	f.Fuzz(func(t *testing.T, in string, keys uint8, cut uint) {
		cut %= uint(len(in) + 1)
		length, whole := scanPieces(t, int(keys), in)
		if cutLength, split := scanPieces(t, int(keys), in[:cut], in[cut:]); cutLength != length || split != whole {
			t.Fatalf("whole: %s after %d; cut: %s after %d", whole, length, split, cutLength)
		}
	})
}

func BenchmarkScan(b *testing.B) {
	value := "$100\r\n" + strings.Repeat("v", 100) + "\r\n"
	for keys, reply := range map[int]string{0: value, 5: "*5\r\n" + strings.Repeat(value, 5)} {
		b.Run(fmt.Sprint(keys, "items"), func(b *testing.B) {
			codec, in := NewCodec(roomy), []byte(reply)
			var x protocol.Exchange
			for b.Loop() {
				expect(&x, keys)
				if _, _, err := codec.Scan(&x, in); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
