package memcache

import (
	"encoding/binary"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

var packetLimits = protocol.Limits{MaxValueSize: 100, MaxRequestSize: 1000, MaxArguments: 4}

var packetCases = map[testbed.Packet]outcome{
	{Opcode: testbed.OpGetKQ, Key: "a"}:                          forwarded("gets a\r\n", "a"),
	{Opcode: testbed.OpGet, Key: "a\r\nb"}:                       forwarded("mg YQ0KYg== v f c b\r\n", "a\r\nb"),
	testbed.Touch(testbed.OpGAT, "a", math.MaxUint32):            forwarded("gats 2147483647 a\r\n", "a"),
	testbed.Touch(testbed.OpTouch, "a", 0):                       forwarded("mg a f c T0\r\n", "a"),
	testbed.Store(testbed.OpSet, "a", "", 0, 0):                  forwarded("ms a 0 c\r\n\r\n", "a"),
	testbed.Store(testbed.OpSetQ, "a b", "v", 7, 9):              forwarded("ms YSBi 1 c F7 T9 P b\r\nv\r\n", "a b"),
	testbed.Store(testbed.OpAdd, "a", "v", 0, 9):                 forwarded("ms a 1 c T9 ME\r\nv\r\n", "a"),
	testbed.Store(testbed.OpAdd, "a", "v", 0, 0).WithCAS(5):      forwarded("ms a 1 c C5\r\nv\r\n", "a"),
	{Opcode: testbed.OpPrepend, Key: "a", Value: "v", CAS: 5}:    forwarded("ms a 1 c MP C5\r\nv\r\n", "a"),
	{Opcode: testbed.OpDelete, Key: "a", CAS: 5}:                 forwarded("md a C5\r\n", "a"),
	testbed.Count(testbed.OpDecrement, "a", 1, 2, 3):             forwarded("ma a v c D1 J2 N3 MD\r\n", "a"),
	testbed.Count(testbed.OpIncrement, "a", 1, 2, dontCreate):    forwarded("ma a v c D1\r\n", "a"),
	testbed.Touch(testbed.OpFlush, "", 5):                        {action: protocol.Special, wire: "flush_all 5\r\n"},
	{Opcode: testbed.OpStat, Key: "items"}:                       {action: protocol.Special, wire: "stats items\r\n"},
	{Opcode: testbed.OpStat, Key: "items\r\nflush_all"}:          rejected("ERROR\r\n"),
	{Opcode: testbed.OpLogIn, Key: "PLAIN", Value: "\x00u\x00p"}: {action: protocol.Special},
	{Opcode: 0x77, Key: "a", Value: "v"}:                         rejected("ERROR\r\n"),

	testbed.Store(testbed.OpSet, "a", strings.Repeat("v", 101), 0, 0): {action: protocol.Forward, wire: "md a\r\n", keys: "a", reply: tooLarge.reply, rejected: true},
	testbed.Store(testbed.OpAdd, "a", strings.Repeat("v", 41), 0, 0):  tooLarge,

	{Opcode: testbed.OpGet}:                        closed(string(replyBadFormat)),
	{Opcode: testbed.OpGet, Key: tooLongKey}:       closed(string(replyBadFormat)),
	{Opcode: testbed.OpSet, Key: "a", Extras: "x"}: closed(string(replyBadFormat)),
}

func TestParseBinaryAtEveryCut(t *testing.T) {
	for request, first := range packetCases {
		input, want := testbed.Packets(request, testbed.Packet{Opcode: testbed.OpNoOp}), []outcome{first, answered(replyNoOp)}
		if first.action == protocol.Close {
			want = want[:1]
		}
		for cut := range len(input) {
			if got := parseAll(packetLimits, input[:cut], input[cut:]); !slices.Equal(got, want) {
				t.Errorf("%v cut at %d:\n got %#v\nwant %#v", request, cut, got, want)
				break
			}
		}
	}
}

func TestQuietGetsAreJoined(t *testing.T) {
	var input string
	for _, key := range []string{"a", "b", "c", "d", "e", "f", "g h", "i", protocol.ReservedPrefix, "j", "k"} {
		input += testbed.Packets(testbed.Packet{Opcode: testbed.OpGetKQ, Key: key})
	}
	var wires []string
	for _, o := range parseAll(packetLimits, input[:len(input)-1], "k") {
		wires = append(wires, strings.TrimSpace(o.wire))
	}
	want := []string{"gets a b c d", "gets e f", "mg ZyBo v f c b", "gets i", "gets " + protocol.ReservedPrefix, "gets j", "gets k"}
	if !slices.Equal(wires, want) {
		t.Errorf("got %q, want %q", wires, want)
	}
}

// FuzzParseBinary holds each translation to what the text parser makes of its wire, since
// that is how a stage will see it.
func FuzzParseBinary(f *testing.F) {
	for request := range packetCases {
		f.Add(testbed.Packets(request, request)[1:])
	}
	f.Add(testbed.Packets(testbed.Packet{Key: strings.Repeat(" ", maxKeyLength)})[1:])
	f.Fuzz(func(t *testing.T, rest string) {
		input := "\x80" + rest
		apart := packetLimits
		apart.MaxArguments = 1 // how a burst is joined depends on how it arrives
		if whole, cut := parseAll(apart, input), parseAll(apart, bytewise(input)...); !slices.Equal(cut, whole) {
			t.Fatalf("whole %#v\nbytewise %#v", whole, cut)
		}
		var state protocol.ParseState
		var req, again protocol.Request
		for in, n, codec := []byte(input), 1, NewCodec(packetLimits); n > 0 && req.Action != protocol.Close; in = in[n:] {
			if n = codec.Parse(&state, in, &req); req.Action != protocol.Forward {
				continue
			}
			if len(req.Keys) > 1 {
				for i, ticket := range Tickets(req.Echo) {
					if !opcodes[ticket.Opcode].quiet || ticket.Echo != nil && !slices.Equal(ticket.Echo, req.Keys[i]) {
						t.Fatalf("ticket %d of %q is %+v", i, req.Wire, ticket)
					}
				}
			}
			size := NewCodec(roomyLimits).Parse(new(protocol.ParseState), req.Wire, &again)
			sameWords := func(a, b [][]byte) bool { return slices.EqualFunc(a, b, slices.Equal) }
			if size != len(req.Wire) || !safeWire.Match(again.Wire) || again.Action != protocol.Forward || again.Rejected || again.Quiet ||
				again.Command != req.Command || !sameWords(again.Args, req.Args) || !sameWords(again.Keys, req.Keys) {
				t.Fatalf("%q is not one request: %+v, and again %+v", req.Wire, req, again)
			}
		}
	})
}

// FuzzRespond requires whole responses, whatever a server or a stage has said.
func FuzzRespond(f *testing.F) {
	for _, reply := range []string{
		"VALUE a 7 1 5\r\nv\r\nEND\r\n", "VA 1 f7 c5\r\n1\r\n", "HD c5\r\n", "END\r\n", "NS\r\n", "STAT a b\r\nEND\r\n", "SERVER_ERROR no\r\n", Mechanisms,
	} {
		for _, opcode := range []byte{testbed.OpGetK, testbed.OpSetQ, testbed.OpIncrement, testbed.OpStat} {
			f.Add(opcode, []byte(reply))
		}
	}
	f.Fuzz(func(t *testing.T, opcode byte, reply []byte) {
		ticket := Ticket{Opcode: opcode, Opaque: 9, Echo: []byte("key")}
		out := slices.Concat(ticket.Respond(nil, reply))
		if len(out) == 0 && !opcodes[opcode].quiet {
			t.Fatal("no response")
		}
		for len(out) > 0 {
			if out[0] != responseMagic || out[1] != opcode || binary.BigEndian.Uint32(out[12:]) != 9 {
				t.Fatalf("%q is not this request's response", out)
			}
			out = out[headerSize+binary.BigEndian.Uint32(out[8:]) : len(out) : len(out)]
		}
	})
}
