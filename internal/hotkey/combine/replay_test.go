package combine

import (
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A refusedAsk is a request whose server has one reply to everything.
type refusedAsk struct {
	refusal string
	replies *[]string
}

func (a refusedAsk) Answer(result stage.Result) {
	*a.replies = append(*a.replies, string(result.Reply))
}
func (a refusedAsk) Release([]byte) { *a.replies = append(*a.replies, "sent by itself") }

func (a refusedAsk) SendShared(_, _ []byte, _ protocol.Shape, shared *stage.SharedCall) {
	shared.Done(stage.Result{Reply: []byte(a.refusal), Failed: true})
}

// Only the last set is sent, so the delete has taken effect only if that removed the old value.
func TestADeleteBetweenRefusedSetsIsNotLost(t *testing.T) {
	t.Parallel()
	const full, busy = "SERVER_ERROR out of memory storing object\r\n", "SERVER_ERROR busy\r\n"
	for refusal, want := range map[string][]string{
		full: {full, "NOT_FOUND\r\n", "END\r\n", full},
		busy: {busy, busy, busy, busy},
	} {
		c := newCombiner(t, protocol.Memcached)(&scene{})
		codec := memcache.NewCodec(protocol.Limits{MaxValueSize: 100, MaxRequestSize: 100, MaxArguments: 10})
		var replies []string
		from := c.NewSequencer()
		for _, wire := range []string{"set k 0 0 1\r\na\r\n", "delete k\r\n", "get k\r\n", "set k 0 0 1\r\nb\r\n"} {
			var req protocol.Request
			if codec.Parse(&protocol.ParseState{}, []byte(wire), &req); !c.Offer(from, &req, stage.Offer{}) {
				t.Fatalf("%q was not taken", wire)
			}
			c.Take(&req, refusedAsk{refusal, &replies})
		}
		if c.open[0].send(); !slices.Equal(replies, want) {
			t.Errorf("got %q, want %q", replies, want)
		}
	}
}
