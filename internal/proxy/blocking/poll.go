package blocking

import (
	"bytes"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A wait on several servers could be served by two of them, and the second element
// would have no client to go to. So lists that are apart are popped in turn, with
// commands that do not wait, until one has an element.

const (
	maxPolledKeys = 64
	// The pause after a round that finds nothing starts short, and doubles.
	firstPollPause, lastPollPause = 2 * time.Millisecond, 100 * time.Millisecond
)

const refusalApart = "CROSSSLOT Keys in request don't hash to the same slot. " +
	"Give the lists one {hash tag}, or set allow: [split_transactions] on the listener to poll them in turn"

// canPoll reports whether a request that has been refused is one for poll.
func (r *request) canPoll(result stage.Result) bool {
	return result.Failed && bytes.HasPrefix(result.Reply, []byte("-CROSSSLOT ")) &&
		r.understood && len(r.Keys) <= maxPolledKeys && resp.PopAtOnce(r.Command) != nil
}

func (b *Blocker) poll() stage.Result {
	t, keys, pop := b.task, b.request.Keys, resp.PopAtOnce(b.request.Command)
	for pause := firstPollPause; ; pause = min(2*pause, lastPollPause) {
		for i := 0; i < len(keys) && !t.Cancelled(); i++ {
			req := &protocol.Request{Command: pop, Keys: keys[i : i+1], Wire: command.Array([]byte(pop.Name), keys[i])}
			switch result := t.Await(func(done stage.Done) { b.Run(req, b.Client(), done) }); {
			case !command.Succeeded(result):
				return result
			case !resp.Value(result.Reply).IsNull():
				return command.Reply(slices.Concat(resp.AppendBulk(resp.AppendArray(nil, 2), keys[i]), result.Reply))
			}
		}
		if b.left() <= 0 || b.Leaving() || t.WaitFor(min(pause, b.left()), b.Leaving) {
			return command.NullArray(b)
		}
	}
}
