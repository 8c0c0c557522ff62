package resp

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

var (
	roomy = protocol.Limits{MaxValueSize: 64 << 20, MaxRequestSize: 128 << 20, MaxArguments: 1 << 20}
	tight = protocol.Limits{MaxValueSize: 20, MaxRequestSize: 80, MaxArguments: 6}
)

// array encodes space-separated words as a request.
func array(words string) string { return testbed.Command(strings.Fields(words)...) }

func forwarded(wire string, keys ...string) string { return fmt.Sprintf("forward %q %q", wire, keys) }

func handedOver(wire string, keys ...string) string { return fmt.Sprintf("special %q %q", wire, keys) }

// parsePieces parses input as it would arrive in the given pieces and describes
// what comes of it. Each call gets a new buffer, which is overwritten after it,
// and another connection uses the Codec in between.
func parsePieces(t *testing.T, limits protocol.Limits, pieces ...string) (events []string) {
	t.Helper()
	codec := NewCodec(limits)
	var state protocol.ParseState
	var req protocol.Request
	held := ""
	for _, piece := range pieces {
		held += piece
		for more := true; more; {
			codec.Parse(new(protocol.ParseState), []byte("MSET other 1 client 2\n"), &req)
			in := []byte(held)
			consumed := codec.Parse(&state, in, &req)
			if string(in) != held {
				t.Fatalf("Parse changed %q to %q", held, in)
			}
			switch req.Action {
			case protocol.Special:
				events = append(events, fmt.Sprintf("special %q %q", req.Wire, req.Keys))
			case protocol.Incomplete:
				more = false
			case protocol.Close:
				return append(events, "close "+string(req.Reply))
			case protocol.Forward:
				if want := AppendCommand(nil, req.Args...); !bytes.Equal(req.Wire, want) {
					t.Fatalf("forwarded %q, not the canonical %q", req.Wire, want)
				}
				events = append(events, fmt.Sprintf("forward %q %q", req.Wire, req.Keys))
			case protocol.Answer:
				if req.Rejected != bytes.HasPrefix(req.Reply, []byte("-")) {
					t.Fatalf("Rejected is %v for %q", req.Rejected, req.Reply)
				}
				if len(req.Reply) > 0 {
					events = append(events, string(req.Reply))
				}
			}
			if more && consumed == 0 {
				t.Fatalf("acted on %q without consuming any", held)
			}
			held = held[consumed:]
			clear(in)
		}
	}
	return events
}

// cuts returns data whole, a byte at a time, and in two at every offset.
func cuts(data string) [][]string {
	var singly []string
	ways := [][]string{{data}}
	for i := range len(data) {
		singly = append(singly, data[i:i+1])
		ways = append(ways, []string{data[:i], data[i:]})
	}
	return append(ways, singly)
}

const pong = "+PONG\r\n"

func broken(problem string) string { return "close -ERR Protocol error: " + problem + "\r\n" }

var (
	getA     = forwarded(array("GET a"), "a")
	overSize = "-ERR value of 21 bytes exceeds the proxy's max_value_size of 20\r\n"
	overArgs = "-ERR request of 7 arguments exceeds the proxy's max_arguments of 6\r\n"
)

var parseCases = []struct {
	in   string
	want []string
}{
	{array("GET a") + array("PING") + array("GET a"), []string{getA, pong, getA}},
	{"\r\n*0\r\n*-1\r\n \t\nPING\n", []string{pong}},
	{testbed.Command("sEt", "", "\r\n\x00"), []string{forwarded(testbed.Command("sEt", "", "\r\n\x00"), "")}},
	{"*2\r\n$3\r\nGETxx$1\r\na\n\n", []string{getA}},
	{"*2\r?$3\r\nGET\r\n$1\r\na\r\n", []string{getA}},
	{"*2\r\n$3\r\nGET\r\n$1\r?a\r\n", []string{getA}},
	{`SET q"a b\x41\n\xZ" '\'\n'` + "\r\n", []string{forwarded(testbed.Command("SET", "qa bA\nxZ", `'\n`), "qa bA\nxZ")}},
	{"GET \"a\r\n", []string{broken("unbalanced quotes in request")}},
	{"GET 'a'b\r\n", []string{broken("unbalanced quotes in request")}},
	{"\x16\x03\x01\x00", []string{broken("NUL byte in inline request")}},
	{"PING\n*1\r\n:1\r\n", []string{pong, broken("expected '$', got ':'")}},
	{"*1\r\n\r\n", []string{broken("expected '$', got ' '")}},
	{"*x\r\n", []string{broken("invalid multibulk length")}},
	{"*01\r\n", []string{broken("invalid multibulk length")}},
	{"*2147483648\r\n", []string{broken("invalid multibulk length")}},
	{"*1\r\n$-1\r\n", []string{broken("invalid bulk length")}},
	{"*1\r\n$+4\r\n", []string{broken("invalid bulk length")}},
	{"*1\r\n$04\r\n", []string{broken("invalid bulk length")}},
	{"*1\r\n$536870913\r\n", []string{broken("invalid bulk length")}},
	{"*1\r\n$9223372036854775807\r\n", []string{broken("invalid bulk length")}},
	{"QUIT\nGET a\n", []string{"close +OK\r\n"}},
	{"POST / HTTP/1.1\r\nGET a\r\n", []string{"close "}},
	{"Host: x\r\nGET a\r\n", []string{"close "}},
	{"SELECT 01\n", []string{"-ERR value is not an integer or out of range\r\n"}},
	{"COPY a b DB x\n", []string{"-ERR value is not an integer or out of range\r\n"}},
	{"EVAL s 2 k\n", []string{handedOver(array("EVAL s 2 k"))}},
	{"EVAL s 9223372036854775807 k\n", []string{handedOver(array("EVAL s 9223372036854775807 k"))}},
	{"SORT a BY nosort GET #\n", []string{forwarded(array("SORT a BY nosort GET #"), "a")}},
	{"SORT a GET w*\n", []string{"-" + unsupported("sort by/get pattern", "the keys it names may be on other servers") + "\r\n"}},
	{"XREAD BLOCK 0 STREAMS a $\n", []string{handedOver(array("XREAD BLOCK 0 STREAMS a $"), "a")}},
	{array("XREAD block\x00x 0 STREAMS a $"), []string{handedOver(array("XREAD block\x00x 0 STREAMS a $"), "a")}},

	// A limit is reported on sight, and the rest of that request never runs.
	{"*3\r\n$3\r\nSET\r\n$21\r\n", []string{overSize}},
	{"*7\r\n", []string{overArgs}},
	{testbed.Command("SET", "\nDEL a\nDEL a\nDEL ab\n\n", "\nDEL a\n") + "GET a\n", []string{overSize, getA}},
	{array("MGET a b c d e f") + "GET a\n", []string{overArgs, getA}},
	{"MGET a b c d e f\nGET a\n", []string{overArgs, getA}},
	{"GET 123456789012345678901\nGET a\n", []string{overSize, getA}},
	{array("MGET"+strings.Repeat(" 12345678901234567890", 4)) + "GET a\n", []string{
		"-ERR request exceeds the proxy's max_request_size of 80 bytes\r\n", getA,
	}},
	{"*7\r\n:1\r\n", []string{overArgs, broken("expected '$', got ':'")}},
}

func TestParseHoweverCut(t *testing.T) {
	for _, test := range parseCases {
		for _, pieces := range cuts(test.in) {
			if got := parsePieces(t, tight, pieces...); !slices.Equal(got, test.want) {
				t.Errorf("%q:\n got %q\nwant %q", pieces, got, test.want)
				break
			}
		}
	}
}

func TestEndlessLines(t *testing.T) {
	for start, problem := range map[string]string{
		"a":       "too big inline request",
		"*":       "too big mbulk count string",
		"*1\r\n$": "too big bulk count string",
	} {
		line := strings.Repeat("1", maxLine-1)
		if got := parsePieces(t, roomy, start, line); got != nil {
			t.Errorf("%q at the limit: %q", start, got)
		}
		if got := parsePieces(t, roomy, start, line, "1"); !slices.Equal(got, []string{broken(problem)}) {
			t.Errorf("%q past the limit: %q", start, got)
		}
	}
}

func TestUnfinishedRequestIsNotRescanned(t *testing.T) {
	for _, start := range []string{"*4\r\n$4\r\nMGET\r\n$1\r\na\r\n", "MGET a"} {
		codec, in := NewCodec(roomy), []byte(start+"$1")
		var state protocol.ParseState
		var req protocol.Request
		codec.Parse(&state, in[:len(start)], &req)
		clear(in[1:len(start)]) // a second look would find this broken
		if codec.Parse(&state, in, &req); req.Action != protocol.Incomplete {
			t.Errorf("%q: %q", start, req.Reply)
		}
	}
}

func parse(codec *Codec, in string) *protocol.Request {
	req := new(protocol.Request)
	codec.Parse(new(protocol.ParseState), []byte(in), req)
	return req
}

func TestAppendSubset(t *testing.T) {
	codec := NewCodec(roomy)
	for whole, want := range map[string]string{
		"MGET a b c":       "MGET a c",
		"del a b a":        "del a a",
		"MSET a 1 b 2 c 3": "MSET a 1 c 3",
	} {
		if got := codec.AppendSubset([]byte("x"), parse(codec, array(whole)), []int{0, 2}); string(got) != "x"+array(want) {
			t.Errorf("%s: %q", whole, got)
		}
	}
}

func TestGiantRequestLeavesNoScratch(t *testing.T) {
	codec := NewCodec(roomy)
	parse(codec, strings.Replace(array("MSET"+strings.Repeat(" key value", 20_000)), "MSET\r\n", "MSET..", 1))
	parse(codec, array("GET a"))
	if cap(codec.args) > keptWords || cap(codec.keys) > keptWords || cap(codec.wire) > keptBytes {
		t.Errorf("kept room for %d arguments, %d keys and %d bytes", cap(codec.args), cap(codec.keys), cap(codec.wire))
	}
}

func TestRequestPathAllocatesNothing(t *testing.T) {
	codec := NewCodec(roomy)
	var state protocol.ParseState
	var req protocol.Request
	var subset []byte
	for _, words := range []string{"GET a", "SET a 1 EX 5", "MGET a b", "MSET a 1 b 2", "EVALSHA s 1 a", "PING"} {
		for _, in := range [][]byte{[]byte(array(words)), []byte(words + "\r\n")} {
			if allocs := testing.AllocsPerRun(20, func() {
				codec.Parse(&state, in[:len(in)-3], &req)
				codec.Parse(&state, in, &req)
				if req.Command.Split != protocol.NoSplit {
					subset = codec.AppendSubset(subset[:0], &req, []int{1})
				}
			}); allocs != 0 {
				t.Errorf("%q: %v allocations", in, allocs)
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, test := range parseCases {
		f.Add(test.in, uint(len(test.in)/2))
	}
	for _, example := range movableKeyExamples {
		f.Add(example+"\n", uint(1))
	}
	f.Fuzz(func(t *testing.T, in string, cut uint) {
		cut %= uint(len(in) + 1)
		for _, limits := range []protocol.Limits{roomy, tight} {
			whole, split := parsePieces(t, limits, in), parsePieces(t, limits, in[:cut], in[cut:])
			if !slices.Equal(whole, split) {
				t.Fatalf("whole %q, cut %q", whole, split)
			}
		}
	})
}

func BenchmarkParse(b *testing.B) {
	for name, words := range map[string]string{
		"get":  "GET key:000001",
		"set":  "SET key:000001 " + strings.Repeat("v", 100),
		"mget": "MGET" + strings.Repeat(" key:000001", 20),
	} {
		b.Run(name, func(b *testing.B) {
			codec, in := NewCodec(roomy), []byte(array(words))
			var state protocol.ParseState
			var req protocol.Request
			for b.Loop() {
				codec.Parse(&state, in, &req)
			}
		})
	}
}
