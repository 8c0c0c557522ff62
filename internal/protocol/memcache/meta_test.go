package memcache

import (
	"reflect"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

func TestMetaGet(t *testing.T) {
	for input, want := range map[string]struct {
		wire, reply string
		writes      bool
	}{
		"mg k v f c t\r\n":             {wire: "mg k v f c t\r\n"},
		"mg  k  value k\n":             {wire: "mg k v k\r\n"},
		"mg k v N+30\r\n":              {wire: "mg k v N30\r\n", writes: true},
		"mg k T-1\r\n":                 {wire: "mg k T-1\r\n", writes: true},
		"mg k v v\r\n":                 {reply: string(replyDuplicateFlag)},
		"mg k Tsoon\r\n":               {reply: string(replyBadToken)},
		"mg k v q\r\n":                 {wire: "mg k v\r\n"},
		"mg aw== b v\r\n":              {wire: "mg aw== b v\r\n"},
		"mg x" + longestKey + " v\r\n": {reply: string(replyBadFormat)},
	} {
		var req protocol.Request
		NewCodec(roomyLimits).Parse(new(protocol.ParseState), []byte(input), &req)
		if string(req.Wire) != want.wire || string(req.Reply) != want.reply || req.Command.Is(protocol.Write) != want.writes {
			t.Errorf("%q: forwards %q, answers %q, as %+v", input, req.Wire, req.Reply, req.Command)
		}
	}
}

func TestMetaRepliesEndInTheRightPlace(t *testing.T) {
	for _, reply := range []string{"EN\r\n", "HD t-1\r\n", "NF\r\n", "VA 0 c1 W\r\n\r\n", "VA 4\r\nEN\r\n\r\n", "SERVER_ERROR no\r\n"} {
		for cut := range len(reply) {
			codec, x := NewCodec(roomyLimits), protocol.Exchange{Shape: protocol.Meta}
			first, early, _ := codec.Scan(&x, []byte(reply[:cut]))
			rest, done, err := codec.Scan(&x, []byte(reply[first:]+"EN\r\n"))
			if early || !done || err != nil || first+rest != len(reply) {
				t.Errorf("%q cut at %d: took %d+%d bytes, done %t then %t, %v", reply, cut, first, rest, early, done, err)
			}
		}
	}
}

func FuzzParseMetaItem(f *testing.F) {
	const sample = "VA 2 f7 c19 t-1 Z\r\nhi\r\n"
	want := MetaItem{Found: true, Value: []byte("hi"), Flags: 7, CAS: 19, TTL: -1, Leased: true}
	if got, ok := ParseMetaItem([]byte(sample)); !ok || !reflect.DeepEqual(got, want) {
		f.Errorf("got %+v, %t", got, ok)
	}
	for _, seed := range []string{sample, "EN\r\n", "VA 3\r\nhi\r\n", "VA 0  f\r\n\r\n", ""} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, reply []byte) {
		if item, ok := ParseMetaItem(reply); ok {
			retrieval := string(item.AppendRetrieval(nil, []byte("k"), true))
			if got := scanAll("k", retrieval); !got.done || got.length != len(retrieval) {
				t.Fatalf("%q gave %q, which is not one reply", reply, retrieval)
			}
		}
	})
}
