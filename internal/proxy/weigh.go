package proxy

import (
	"math/rand/v2"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	maxWeighedAtOnce = 4096
	// weighingMargin is how many times the expected reply must fit for the rest
	// of the values to go unweighed.
	weighingMargin = 8
)

// sendIfItFits sends the one part of a long MGET that stays whole, or else fails it. Redis
// answers nobody while it builds a reply, so it is not asked for one that the client has
// no room for.
func (r *request) sendIfItFits(t *command.Task) {
	s, p := r.session, r.parts[0]
	r.pending++
	keys := s.worker.newOp(s.routeTo(p.server), stage.Client{}, r.unsent[0]).Keys
	if err := weigh(t, p.server, keys, overdraft*s.worker.limits.ClientBuffer); err == nil || err == errReplyTooLarge {
		r.failure = err
		r.sendPaced()
	} else { // the client has waited long enough
		r.unsent, s.flow.paced = nil, nil
		s.flow.awaited += p.values()
		p.Receive(pool.NewReply(nil, err))
	}
	r.partDone()
}

// weigh asks for the sizes of values in a random order, in growing rounds, until it is
// clear whether they fit. It fails with errReplyTooLarge or a timeout.
func weigh(t *command.Task, server *serverRoute, keys [][]byte, room int) *pool.Error {
	rand.Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
	for weighed, bytes := 0, 0; ; {
		round := keys[weighed:min(weighed+min(max(weighed, pacedPartKeys), maxWeighedAtOnce), len(keys))]
		for _, result := range t.All(len(round), func(i int, done stage.Done) {
			server.Send(stage.Client{}, command.Array([]byte("STRLEN"), round[i]), protocol.Single, done)
		}) {
			if result.Err != nil && result.Err.Failure == pool.Timeout {
				return result.Err
			}
			bytes += int(resp.Value(result.Reply).Int()) // none for an error, as MGET gives nil for a key of another type
		}
		switch weighed += len(round); {
		case bytes > room:
			return errReplyTooLarge
		case weighed == len(keys) || bytes/weighed*len(keys) < room/weighingMargin:
			return nil
		}
	}
}
