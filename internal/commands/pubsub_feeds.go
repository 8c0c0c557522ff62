package commands

import (
	"maps"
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

	topics     map[topic]struct{}
	counts     [topicKinds]int64
	topicBytes int

	// Channels know no databases, except in the names of keyspace notifications.
	feeds   map[keyspace]*topicFeed
	missing map[keyspace]place // servers that should have a feed, and have none
	redial  redial
	warned  bool // of a refusal, since the feeds were last whole
	stopped bool

	joining bool           // a subscription has yet to be confirmed
	early   []earlyMessage // messages that must follow that; the client's account pays
	leaving bool           // the end of one has yet to be confirmed
}

type topicFeed struct {
	*feed
	at      place
	topics  map[topic]struct{} // as of the requests sent so far
	pending int                // rounds of requests not yet confirmed
}

// changes are one round of requests for a feed: channels by verb.
type changes map[string][]string

// reconcile has the servers agree with s.topics about the given topics. done hears
// why a needed server did not. A patient round leaves servers that are known to
// be down to a later one.
func (s *subscriptions) reconcile(topics []topic, patient bool, done func(*pool.Error)) {
	if s.stopped {
		done(nil)
		return
	}
	var failure *pool.Error
	rounds, needed := map[*topicFeed]changes{}, map[*topicFeed]bool{}
	for _, t := range topics {
		var sources []source
		if s.has(t) {
			sources = s.client.sourcesOf(t)
		}
		wanted := make(map[*topicFeed]bool, len(sources))
		for _, from := range sources {
			f, err := s.feedTo(from.place, patient || !from.needed)
			if f != nil {
				wanted[f], needed[f] = true, needed[f] || from.needed
			} else if from.needed && err != nil {
				failure = err
			}
		}
		for _, f := range s.feeds {
			if _, has := f.topics[t]; has || wanted[f] {
				if rounds[f] == nil {
					rounds[f] = changes{}
				}
				f.change(t, wanted[f], rounds[f])
			}
		}
	}
	steps := newCountdown(func() { done(failure) })
	heard := func(err *pool.Error) {
		if err != nil {
			failure = err
		}
		steps.end()
	}
	for f, round := range rounds {
		if isNeeded, wanted := needed[f]; wanted && !isNeeded && !s.leaving {
			s.send(f, round, func(*pool.Error) {})
			continue
		}
		steps.add()
		s.send(f, round, heard)
	}
	steps.end()
}

func (f *topicFeed) change(t topic, wanted bool, round changes) {
	if _, has := f.topics[t]; has == wanted {
		return
	}
	verb := topicVerbs[t.kind].subscribe
	if wanted {
		f.topics[t] = struct{}{}
	} else {
		verb = topicVerbs[t.kind].unsubscribe
		delete(f.topics, t)
	}
	round[verb] = append(round[verb], swapDatabase(t.name, f.at))
}

// wireRoundEnd changes nothing on a feed, and no server that has one refuses it.
// PING is refused in states that allow SUBSCRIBE, such as after a failed save.
var wireRoundEnd = bulkArray("HELLO", "3")

// send follows a round with wireRoundEnd. The round draws only pushes, unless it
// is refused, so the next reply tells how it went.
func (s *subscriptions) send(f *topicFeed, round changes, done func(*pool.Error)) {
	for verb, names := range round {
		perRequest := len(names)
		if f.at.pool.IsCluster() {
			perRequest = 1 // sharded channels need not share a slot
		}
		for some := range slices.Chunk(names, perRequest) {
			f.Write(appendBulks(appendBulks(redcon.AppendArray(nil, 1+len(some)), verb), some...))
		}
	}
	f.pending++
	runErrand(f.Backend, wireRoundEnd, func(result stage.Result) {
		err := failureOf(result, "the subscription")
		switch f.pending--; {
		case err != nil:
			if result.Failed && !s.joining && !s.warned { // no client waits to be told
				s.warned = true
				f.Warn("a subscriber is missing this server's messages; retrying", err)
			}
			s.lose(f)
		case f.unused():
			s.release(f)
		case s.whole():
			s.warned = false
			s.redial.succeeded()
		}
		done(err)
	})
}

// whole reports that every server has confirmed. One that is being tried again
// is not missing, and must not have its pause reset by the others' answers.
func (s *subscriptions) whole() bool {
	for _, f := range s.feeds {
		if f.pending > 0 {
			return false
		}
	}
	return len(s.missing) == 0
}

// feedTo returns neither a feed nor an error if it is patient and the server is down.
func (s *subscriptions) feedTo(at place, patient bool) (*topicFeed, *pool.Error) {
	if f := s.feeds[at.keyspace()]; f != nil {
		return f, nil
	}
	if patient && !s.client.worthDialing(at) {
		s.miss(at)
		return nil, nil
	}
	f := &topicFeed{at: at, topics: map[topic]struct{}{}}
	var err *pool.Error
	if f.feed, err = s.client.openFeed(at, func(message []byte) { s.pushed(f, message) }, func() { s.lose(f) }); err != nil {
		s.miss(at)
		return nil, err
	}
	s.feeds[at.keyspace()] = f
	return f, nil
}

func (f *topicFeed) unused() bool { return len(f.topics) == 0 && f.pending == 0 }

func (s *subscriptions) release(f *topicFeed) {
	delete(s.feeds, f.at.keyspace())
	s.client.Return(f.Backend)
}

func (s *subscriptions) lose(f *topicFeed) {
	if s.feeds[f.at.keyspace()] == f {
		delete(s.feeds, f.at.keyspace())
		f.Close()
		s.miss(f.at)
	}
}

func (s *subscriptions) miss(at place) {
	if s.missing == nil {
		s.missing = map[keyspace]place{}
	}
	s.missing[at.keyspace()] = at
	s.redial.schedule(s.client, s.retry)
}

func (s *subscriptions) retry() {
	if len(s.topics) == 0 || slices.ContainsFunc(slices.Collect(maps.Values(s.missing)), s.client.worthDialing) {
		s.restore()
	} else if len(s.missing) > 0 {
		s.redial.schedule(s.client, s.retry)
	}
}

// restore puts every subscription where it belongs, without a word to the client.
func (s *subscriptions) restore() {
	clear(s.missing)
	s.reconcile(slices.Collect(maps.Keys(s.topics)), true, func(*pool.Error) {})
}

func (s *subscriptions) follow() {
	before, view := s.view, s.client.View()
	if s.view = view; view.Table != before.Table || view.Change != before.Change {
		s.restore()
	}
}

func (s *subscriptions) stop() {
	s.stopped = true
	s.redial.stop()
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
		if f.pending == 0 && string(words[0]) == topicVerbs[shardChannel].unsubscribe {
			delete(f.topics, topic{shardChannel, string(words[1])})
			if f.unused() {
				s.release(f)
			}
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
	s.joining, s.early = false, nil
	for _, message := range early {
		s.client.Client().Account.Refund(len(message.wire))
		if s.has(message.topic) {
			s.client.Push(message.wire)
		}
	}
}
