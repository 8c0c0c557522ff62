package memcache

import (
	"bytes"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

var (
	tightLimits = protocol.Limits{MaxValueSize: 10, MaxRequestSize: 1000, MaxArguments: 4}
	roomyLimits = protocol.Limits{MaxValueSize: 4 << 20, MaxRequestSize: 8 << 20, MaxArguments: 1 << 20}

	longestKey = strings.Repeat("k", maxKeyLength)
	tooLongKey = longestKey + "k"
)

// outcome is what the proxy would do with a request.
type outcome struct {
	action          protocol.Action
	wire, reply     string
	keys            string
	quiet, rejected bool
}

func forwarded(wire, keys string) outcome {
	return outcome{action: protocol.Forward, wire: wire, keys: keys}
}

func answered(reply []byte) outcome { return outcome{action: protocol.Answer, reply: string(reply)} }

func rejected(reply string) outcome {
	return outcome{action: protocol.Answer, reply: reply, rejected: true}
}

func closed(reply string) outcome {
	return outcome{action: protocol.Close, reply: reply, rejected: true}
}

func (o outcome) silently() outcome {
	o.quiet, o.reply = true, ""
	return o
}

// parseAll feeds the pieces to a codec as one connection would. Between pieces
// the buffer moves and another connection uses the codec.
func parseAll(limits protocol.Limits, pieces ...string) (outcomes []outcome) {
	codec := NewCodec(limits)
	var (
		state protocol.ParseState
		req   protocol.Request
		held  []byte
	)
	for _, piece := range pieces {
		codec.Parse(new(protocol.ParseState), []byte("set  other 1 2 1 noreply\r\nz\r\n"), &req)
		moved := slices.Concat(held, []byte(piece))
		clear(held)
		for held = moved; ; {
			held = held[codec.Parse(&state, held, &req):]
			if req.Action == protocol.Incomplete {
				break
			}
			outcomes = append(outcomes, outcome{
				req.Action, string(req.Wire), string(req.Reply), string(bytes.Join(req.Keys, []byte(" "))), req.Quiet, req.Rejected,
			})
			if req.Action == protocol.Close {
				return outcomes
			}
		}
	}
	return outcomes
}

func bytewise(input string) []string {
	pieces := make([]string, len(input))
	for i := range pieces {
		pieces[i] = input[i : i+1]
	}
	return pieces
}

var (
	unknown   = rejected("ERROR\r\n")
	badFormat = rejected("CLIENT_ERROR bad command line format\r\n")
	tooLarge  = rejected("SERVER_ERROR object too large for cache\r\n")
	evicted   = outcome{action: protocol.Forward, wire: "delete a\r\n", keys: "a", reply: tooLarge.reply, rejected: true}
	getA      = forwarded("get a\r\n", "a")
)

var parseCases = map[string][]outcome{
	"get a\r\n":                               {getA},
	"get a\n":                                 {getA},
	"  get  a \r\n":                           {getA},
	"get a\x00b c\r\n":                        {getA},
	"get a\r \n":                              {forwarded("get a\r\r\n", "a\r")},
	"gets a b a noreply\r\n":                  {forwarded("gets a b a noreply\r\n", "a b a noreply")},
	"get " + longestKey + "\r\n":              {forwarded("get "+longestKey+"\r\n", longestKey)},
	"get a " + tooLongKey + "\r\n":            {badFormat},
	"get a b c d e\r\nget a\r\n":              {rejected("CLIENT_ERROR too many keys in one request\r\n"), getA},
	"get" + strings.Repeat(" k", 50) + "\r\n": {rejected("CLIENT_ERROR too many keys in one request\r\n")},
	"gat 10 a b\r\n":                          {forwarded("gat 10 a b\r\n", "a b")},
	"gats +1 a\r\n":                           {forwarded("gats 1 a\r\n", "a")},
	"gat 000000000000001 a\r\n":               {forwarded("gat 1 a\r\n", "a")},
	"gat 1\r\n":                               {answered(replyEnd)},
	"gat x a\r\n":                             {rejected("CLIENT_ERROR invalid exptime argument\r\n")},

	"set a 1 2 5\r\nEND\r\n\r\nget a\r\n":       {forwarded("set a 1 2 5\r\nEND\r\n\r\n", "a"), getA},
	"add a 4294967295 -1 0\r\n\r\n":             {forwarded("add a 4294967295 -1 0\r\n\r\n", "a")},
	"set a 4294967297 0 4294967297\r\nx\r\n":    {forwarded("set a 1 0 1\r\nx\r\n", "a")},
	"append a 0 0 1 extra\nx\r\n":               {forwarded("append a 0 0 1\r\nx\r\n", "a")},
	"set a 0 0 1 noreply\r\nx\r\n":              {forwarded("set a 0 0 1\r\nx\r\n", "a").silently()},
	"cas a 0 0 1 18446744073709551615\r\nx\r\n": {forwarded("cas a 0 0 1 18446744073709551615\r\nx\r\n", "a")},
	"cas a 0 0 1 7 noreply\r\nx\r\n":            {forwarded("cas a 0 0 1 7\r\nx\r\n", "a").silently()},
	"cas a 0 0 1 18446744073709551616\r\nx\r\n": {badFormat, unknown},
	"cas a 0 0 1\r\nx\r\n":                      {unknown, unknown},
	"set a\x00b 0 0 1\r\nx\r\n":                 {unknown, unknown},
	"set a 0 99999999999999999999 1\r\nx\r\n":   {badFormat, unknown},
	"set a -1 0 1\r\n\x80\r\n":                  {badFormat, unknown},
	"set a 0 0 -1\r\n":                          {badFormat},
	"set a 0 0 2147483646\r\n":                  {badFormat},
	"set " + tooLongKey + " 0 0 1\r\nx\r\n":     {badFormat, unknown},
	"set a 0 0 1\r\nabc\r\n":                    {rejected("CLIENT_ERROR bad data chunk\r\n"), unknown},
	"set a 0 0 1 noreply\r\nabc\r\n":            {badFormat.silently(), unknown},
	"set a 0 0 2\r\nx":                          nil,

	"set a 0 0 10\r\n0123456789\r\n":                   {forwarded("set a 0 0 10\r\n0123456789\r\n", "a")},
	"set a 0 0 11\r\nget b\r\nget \r\nget a\r\n":       {evicted, getA},
	"set a 0 0 11 noreply\r\n0123456789x\r\nget a\r\n": {evicted.silently(), getA},
	"replace a 0 0 11\r\n0123456789x\r\nget a\r\n":     {tooLarge, getA},
	"set a 0 0 2147483645\r\nget a\r\n":                {evicted},

	"delete noreply\r\n":              {forwarded("delete noreply 0\r\n", "noreply")},
	"delete a 0\r\n":                  {forwarded("delete a\r\n", "a")},
	"delete a 0 noreply\r\n":          {forwarded("delete a\r\n", "a").silently()},
	"delete a 1\r\n":                  {rejected(string(replyDeleteUsage))},
	"delete a 0 0 noreply\r\n":        {unknown},
	"delete " + tooLongKey + "\r\n":   {badFormat},
	"incr a 1\r\n":                    {forwarded("incr a 1\r\n", "a")},
	"decr a \t+1\tx noreply\r\n":      {forwarded("decr a 1\r\n", "a").silently()},
	"incr a -1\r\n":                   {rejected("CLIENT_ERROR invalid numeric delta argument\r\n")},
	"incr " + tooLongKey + " 1\r\n":   {badFormat},
	"touch a -1 noreply\r\n":          {forwarded("touch a -1\r\n", "a").silently()},
	"touch a 9223372036854775808\r\n": {rejected("CLIENT_ERROR invalid exptime argument\r\n")},
	"touch " + tooLongKey + " 1\r\n":  {badFormat},

	"ms a 5 T0 q\r\nget b\r\nget a\r\n":   {forwarded("ms a 5 T0\r\nget b\r\n", "a"), getA},
	"ms a 5 Y\r\nget b\r\nget a\r\n":      {rejected(string(replyInvalidFlag)), getA},
	"ms a 11\r\n0123456789x\r\nget a\r\n": {{action: protocol.Forward, wire: "md a\r\n", keys: "a", reply: tooLarge.reply, rejected: true}, getA},
	"md YSBi b I q\r\n":                   {forwarded("md YSBi b I\r\n", "a b")},
	"ma a D+2 MD Ox v\r\n":                {forwarded("ma a D2 MD Ox v\r\n", "a")},
	"mg a v k\r\nmn\r\n":                  {forwarded("mg a v k\r\n", "a"), answered(replyNoOp)},
	"me YSBi b x\r\n":                     {forwarded("me YSBi b b\r\n", "a b")},

	"\r\n\nget\r\nGET a\r\nbogus noreply\r\n": {unknown, unknown, unknown, unknown, unknown},
	"version foo bar\r\n":                     {answered(replyVersion)},
	"verbosity 1\r\nverbosity x\r\n":          {answered(replyOK), badFormat},
	"quit\r\nget a\r\n":                       {{action: protocol.Close}},
	"stats \r\n":                              {{action: protocol.Special, wire: "stats\r\n"}},
	"flush_all 0 noreply\r\n":                 {{action: protocol.Special, wire: "flush_all 0\r\n", quiet: true}},
	"POST / HTTP/1.1\r\nget a\r\n":            {closed("")},
	"get " + strings.Repeat("k", 996):         {closed("CLIENT_ERROR line too long\r\n")},
}

func TestParseAtEveryCut(t *testing.T) {
	for input, want := range parseCases {
		ways := [][]string{bytewise(input)}
		for cut := range len(input) {
			ways = append(ways, []string{input[:cut], input[cut:]})
		}
		for _, pieces := range ways {
			if got := parseAll(tightLimits, pieces...); !slices.Equal(got, want) {
				t.Errorf("%q:\n got %#v\nwant %#v", pieces, got, want)
				break
			}
		}
	}
}

func TestOnlyRetrievalLinesMayBeLong(t *testing.T) {
	keys := strings.Repeat(" key", maxLineLength)
	for head, want := range map[string]protocol.Action{
		"get": protocol.Forward, " gats 0": protocol.Forward, "delete": protocol.Close, "getx": protocol.Close, //nolint:gocritic // memcached skips a leading space
	} {
		input := head + keys + "\r\n"
		for _, pieces := range [][]string{{input}, {input[:len(input)/2], input[len(input)/2:]}} {
			if got := parseAll(roomyLimits, pieces...); len(got) != 1 || got[0].action != want {
				t.Errorf("a long %q line in %d pieces: want one request with action %d", head, len(pieces), want)
			}
		}
	}
}

func TestLongestTouchRetrievalFitsABackendLine(t *testing.T) {
	var req protocol.Request
	codec := NewCodec(roomyLimits)
	line := fmt.Sprintf("gats %d%s\r\n", math.MinInt32, strings.Repeat(" "+longestKey, 20))
	codec.Parse(new(protocol.ParseState), []byte(line), &req)
	part := codec.AppendSubset(nil, &req, make([]int, req.Command.MaxKeys))
	if req.Command.MaxKeys == 0 || len(part) > 1024 {
		t.Errorf("MaxKeys %d gives a line of %d bytes", req.Command.MaxKeys, len(part))
	}
}

func TestAppendSubset(t *testing.T) {
	codec := NewCodec(roomyLimits)
	for input, want := range map[string]string{"gets a b c\r\n": "gets a c\r\n", "gat  +5 a b c\n": "gat 5 a c\r\n"} {
		var req protocol.Request
		codec.Parse(new(protocol.ParseState), []byte(input), &req)
		if got := string(codec.AppendSubset([]byte(">"), &req, []int{0, 2})); got != ">"+want {
			t.Errorf("%q: got %q, want %q", input, got, ">"+want)
		}
	}
}

func TestAnErrorIsOneLine(t *testing.T) {
	got := NewCodec(roomyLimits).AppendError(nil, protocol.ServerError, "a\r\nEND")
	if want := "SERVER_ERROR a  END\r\n"; string(got) != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestParseAllocatesNothing(t *testing.T) {
	codec := NewCodec(roomyLimits)
	for input, aliased := range map[string]bool{
		"get a\r\n": true, "gets a b c\r\n": true, "set a 0 0 1\r\nx\r\n": true, "set a 0 0 1 noreply\r\nx\r\n": false,
	} {
		var (
			state protocol.ParseState
			req   protocol.Request
		)
		in := []byte(input)
		if allocs := testing.AllocsPerRun(100, func() { codec.Parse(&state, in, &req) }); allocs != 0 {
			t.Errorf("%q: %v allocations", input, allocs)
		}
		if got := &req.Wire[0] == &in[0]; got != aliased {
			t.Errorf("%q: Wire aliases the input: %t, want %t", input, got, aliased)
		}
	}
}

func TestGiantScratchIsDropped(t *testing.T) {
	codec := NewCodec(roomyLimits)
	var req protocol.Request
	codec.Parse(new(protocol.ParseState), []byte("get"+strings.Repeat(" "+longestKey, 10_000)+"\n"), &req)
	if len(req.Wire) <= maxIdleBytes || len(req.Keys) <= maxIdleWords {
		t.Fatalf("only %d bytes and %d keys were parsed", len(req.Wire), len(req.Keys))
	}
	codec.Parse(new(protocol.ParseState), nil, &req)
	if cap(codec.scratch) > maxIdleBytes || cap(codec.words) > maxIdleWords {
		t.Errorf("still holding %d bytes and %d words", cap(codec.scratch), cap(codec.words))
	}
}

// safeWire is the grammar of what a backend may see, written apart from the parser.
var safeWire = regexp.MustCompile(strings.NewReplacer("KEY", `[^ \n\x00]+`, "NUM", `[0-9]{1,20}`,
	"FLAGS", `(?: [bcfhklstuvxI]| [NRT]-?[0-9]{1,10}| [CDEFJ][0-9]{1,20}| M[^ \n\x00]| O[^ \n\x00]{0,31})*`).Replace(
	`^(?:(?:gets?|gats? -?NUM)(?: KEY)+|delete KEY|delete noreply 0|(?:in|de)cr KEY NUM|touch KEY -?NUM|m[gdae] KEYFLAGS|` +
		`(?:(?:set|add|replace|append|prepend) KEY NUM -?NUM NUM|cas KEY NUM -?NUM NUM NUM|ms KEY NUMFLAGS)\r\n(?s:.*))\r\n$`))

func FuzzParse(f *testing.F) {
	for input := range parseCases {
		f.Add(input)
	}
	f.Fuzz(func(t *testing.T, input string) {
		whole := parseAll(tightLimits, input)
		if cut := parseAll(tightLimits, bytewise(input)...); !slices.Equal(cut, whole) {
			t.Fatalf("whole %#v\nbytewise %#v", whole, cut)
		}
		// Re-encoding may add a carriage return to a request that only just fitted.
		limits := tightLimits
		limits.MaxRequestSize *= 2
		for _, o := range whole {
			if o.action != protocol.Forward {
				continue
			}
			if input[0] == requestMagic {
				continue // FuzzParseBinary knows what becomes of those
			}
			want := []outcome{forwarded(o.wire, o.keys)}
			if again := parseAll(limits, o.wire); !safeWire.MatchString(o.wire) || !slices.Equal(again, want) {
				t.Fatalf("%q is not one canonical request: %#v", o.wire, again)
			}
			if o.wire == "delete noreply\r\n" {
				t.Fatal("a delete ends in noreply")
			}
		}
	})
}

func BenchmarkParse(b *testing.B) {
	for name, input := range map[string]string{
		"get":   "get key:00001234\r\n",
		"get20": "get" + strings.Repeat(" key:00001234", 20) + "\r\n",
		"set":   "set key:00001234 0 0 100\r\n" + strings.Repeat("v", 100) + "\r\n",
	} {
		b.Run(name, func(b *testing.B) {
			codec, in := NewCodec(roomyLimits), []byte(input)
			state, req := new(protocol.ParseState), new(protocol.Request)
			for b.Loop() {
				codec.Parse(state, in, req)
			}
		})
	}
}
