package commands

import (
	"cmp"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// subscriptions are what one client has subscribed to, and the feeds that carry
// that out. No feed is shared between clients, so the servers' counts are true.
type subscriptions struct {
	client *Client
	view   *plan.View // the last that they followed
	slots  []uint64   // the digests of its Clusters

	topics     map[topic]struct{}
	counts     [topicKinds]int64
	topicBytes int

	// Channels know no databases, except in the names of keyspace notifications.
	feeds   map[keyspace]*topicFeed
	stopped bool

	joining bool           // a subscription has yet to be confirmed
	early   []earlyMessage // messages that must follow that; the client's account pays
	fresh   map[topic]bool // the topics that it adds, of which nothing is promised yet
	leaving bool           // the end of one has yet to be confirmed
}

type topicFeed struct {
	*feed
	at      place
	topics  map[topic]struct{} // as of the requests sent so far
	pending int                // rounds of requests not yet confirmed
	relied  bool               // losing it may lose messages
	refused bool               // the server may hold more than topics
}

func (f *topicFeed) has(t topic) bool {
	_, found := f.topics[t]
	return found
}

// A round is one batch of requests for a feed.
type round struct {
	names  map[string][]string // by verb
	added  []topic
	needed bool // a subscription is not in effect without it
}

// reconcile has the servers agree with s.topics about the given topics. done hears
// why a needed server did not.
func (s *subscriptions) reconcile(topics []topic, done func(*pool.Error)) {
	if s.stopped {
		done(nil)
		return
	}
	var failure *pool.Error
	rounds := map[*topicFeed]*round{}
	for _, t := range topics {
		var sources []source
		if s.has(t) {
			sources = s.client.sourcesOf(t)
		}
		needed := make(map[*topicFeed]bool, len(sources)) // has all that are wanted
		for _, from := range sources {
			if f, err := s.feedTo(from); f != nil {
				needed[f] = from.needed
			} else if from.needed {
				failure = err
			}
		}
		for _, f := range s.feeds {
			if isNeeded, wanted := needed[f]; wanted || f.has(t) {
				if rounds[f] == nil {
					rounds[f] = &round{names: map[string][]string{}}
				}
				rounds[f].needed = rounds[f].needed || isNeeded
				f.change(t, wanted, rounds[f])
			}
		}
	}
	steps := newCountdown(func() { done(failure) })
	for f, r := range rounds {
		if len(r.names) == 0 && !s.joining {
			continue
		}
		steps.add()
		s.send(f, r, func(err *pool.Error) {
			if err != nil && r.needed {
				failure = err
			}
			steps.end()
		})
	}
	steps.end()
}

func (f *topicFeed) change(t topic, wanted bool, r *round) {
	if f.has(t) == wanted {
		return
	}
	verb := topicVerbs[t.kind].subscribe
	if wanted {
		f.topics[t], r.added = struct{}{}, append(r.added, t)
	} else {
		verb = topicVerbs[t.kind].unsubscribe
		delete(f.topics, t)
	}
	r.names[verb] = append(r.names[verb], swapDatabase(t.name, f.at))
}

// wireRoundEnd changes nothing on a feed, and no server that has one refuses it.
// PING is refused in states that allow SUBSCRIBE, such as after a failed save.
var wireRoundEnd = bulkArray("HELLO", "3")

// send follows a round with wireRoundEnd. The round draws only pushes, unless it
// is refused, so the replies before that one's are errors.
func (s *subscriptions) send(f *topicFeed, r *round, done func(*pool.Error)) {
	for verb, names := range r.names {
		perRequest := len(names)
		if f.at.pool.IsCluster() {
			perRequest = 1 // sharded channels need not share a slot
		}
		for some := range slices.Chunk(names, perRequest) {
			f.Write(appendBulks(appendBulks(redcon.AppendArray(nil, 1+len(some)), verb), some...))
		}
	}
	f.pending++
	f.Timeout = f.at.pool.Timeout
	var failure *pool.Error
	var heard stage.Done
	heard = func(result stage.Result) {
		failure = cmp.Or(failure, failureOf(result, "the subscription"))
		if result.Failed && f.pending == 1 { // behind another round, it could not be told whose a reply is
			runErrand(f.Backend, nil, heard) // for the next reply
			return
		}
		f.pending--
		switch {
		case !succeeded(result):
			s.lose(f)
		case failure != nil:
			f.refused = true
			for _, t := range r.added {
				delete(f.topics, t)
			}
		default:
			f.relied = f.relied || r.needed
		}
		if f.unused() && s.feeds[f.at.keyspace()] == f {
			s.release(f)
		}
		done(failure)
	}
	runErrand(f.Backend, wireRoundEnd, heard)
}

// feedTo opens no feed to a server that is out of service.
func (s *subscriptions) feedTo(from source) (*topicFeed, *pool.Error) {
	if f := s.feeds[from.keyspace()]; f != nil {
		return f, nil
	}
	if s.client.outOfService(from.place) {
		return nil, errOutOfService(from.place)
	}
	f := &topicFeed{at: from.place, topics: map[topic]struct{}{}}
	var err *pool.Error
	if f.feed, err = s.client.openFeed(from.place, func(message []byte) { s.pushed(f, message) }, func() { s.lose(f) }); err != nil {
		return nil, err
	}
	s.feeds[from.keyspace()] = f
	return f, nil
}

func (f *topicFeed) unused() bool { return len(f.topics) == 0 && f.pending == 0 }

func (s *subscriptions) release(f *topicFeed) {
	delete(s.feeds, f.at.keyspace())
	if f.refused {
		f.Close()
	}
	s.client.Return(f.Backend)
}

func (s *subscriptions) lose(f *topicFeed) {
	if s.feeds[f.at.keyspace()] != f {
		return
	}
	delete(s.feeds, f.at.keyspace())
	if f.relied && (len(f.topics) > 0 || !s.leaving) {
		s.abandon("the connection to " + f.at.String() + " was lost")
	}
	f.Close()
}

func (s *subscriptions) stop() {
	s.stopped = true
	feeds := s.feeds
	s.feeds = nil
	for _, f := range feeds {
		f.Close()
	}
}

// pushed passes a message on. A server's confirmations carry its own counts, and
// are dropped.
func (s *subscriptions) pushed(f *topicFeed, push []byte) {
	c, from := s.client, f.at
	words := scalarsOf(push)
	if len(words) < 3 {
		return
	}
	kind := slices.IndexFunc(topicVerbs[:], func(verbs verbsOfKind) bool { return verbs.message == string(words[0]) })
	if kind < 0 {
		// Unasked, a Cluster server says this when a channel's slot has left it.
		if string(words[0]) == topicVerbs[shardChannel].unsubscribe && f.has(topic{shardChannel, string(words[1])}) {
			s.abandon("a channel's slot has left " + from.String())
		}
		return
	}
	name, channel := swapDatabase(string(words[1]), from), swapDatabase(string(words[len(words)-2]), from)
	payload := words[len(words)-1]
	if !s.leaving && !s.has(topic{topicKind(kind), name}) || !c.mayHear(channel, payload) {
		return
	}
	if topicKind(kind) == channelPattern && c.isEcho(channel, from) {
		return
	}
	message := appendBulks(c.spelling().aggregate(make([]byte, 0, len(push)), '>', len(words)), topicVerbs[kind].message, name)
	if topicKind(kind) == channelPattern {
		message = appendBulks(message, channel)
	}
	message = redcon.AppendBulk(message, payload)
	switch {
	case !s.joining:
		c.Push(message)
	case c.Client().Account.Charge(len(message)):
		s.early = append(s.early, earlyMessage{topic{topicKind(kind), name}, message})
	default:
		c.Overflow()
		s.stop()
	}
}

type earlyMessage struct {
	topic topic
	wire  []byte
}

func (s *subscriptions) releaseEarly() {
	early := s.early
	s.joining, s.early, s.fresh = false, nil, nil
	for _, message := range early {
		s.client.Client().Account.Refund(len(message.wire))
		if s.has(message.topic) {
			s.client.Push(message.wire)
		}
	}
}
