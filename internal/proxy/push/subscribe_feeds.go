package push

import (
	"cmp"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

type topicFeed struct {
	*pool.Backend
	at      routing.Place
	topics  map[topic]bool // as of the requests sent so far
	pending int            // rounds of requests not yet confirmed
	relied  bool           // losing it may lose messages
	refused bool           // the server may hold more than topics
}

// A round is one batch of requests for a feed.
type round struct {
	names  map[string][]string // by command
	added  []topic
	needed bool // a subscription is not in effect without it
}

// reconcile has the servers agree with s.topics about the given topics. done hears
// why a needed server did not.
func (s *subscriptions) reconcile(topics []topic, done stage.Done) {
	if s.stopped {
		done(stage.Result{})
		return
	}
	var failure *pool.Error
	routes, rounds := s.Routes(), map[*topicFeed]*round{}
	for _, t := range topics {
		var sources []source
		if s.topics[t] {
			sources = sourcesOf(routes, t)
		}
		needed := make(map[*topicFeed]bool, len(sources)) // has all that are wanted
		for _, from := range sources {
			if f, err := s.feedTo(from.Place); f != nil {
				needed[f] = from.needed
			} else if from.needed {
				failure = err
			}
		}
		for _, f := range s.feeds {
			if isNeeded, wanted := needed[f]; wanted || f.topics[t] {
				if rounds[f] == nil {
					rounds[f] = &round{names: map[string][]string{}}
				}
				rounds[f].needed = rounds[f].needed || isNeeded
				f.change(t, wanted, rounds[f])
			}
		}
	}
	pending := 0 // no round ends within send
	for f, r := range rounds {
		if len(r.names) == 0 && s.joining == nil {
			continue
		}
		pending++
		s.send(f, r, func(err *pool.Error) {
			if err != nil && r.needed {
				failure = err
			}
			if pending--; pending == 0 {
				done(stage.Result{Err: failure})
			}
		})
	}
	if pending == 0 {
		done(stage.Result{Err: failure})
	}
}

// feedTo opens no feed to a server that is out of service.
func (s *subscriptions) feedTo(at routing.Place) (*topicFeed, *pool.Error) {
	if f := s.feeds[command.KeyspaceOf(at)]; f != nil {
		return f, nil
	}
	if s.Routes().OutOfService(at) {
		return nil, errOutOfService(at)
	}
	f := &topicFeed{at: at, topics: map[topic]bool{}}
	var err *pool.Error
	if f.Backend, err = s.openFeed(at, func(message []byte) { s.pushed(f, message) }, func() { s.lose(f) }); err != nil {
		return nil, err
	}
	s.feeds[command.KeyspaceOf(at)] = f
	return f, nil
}

func (f *topicFeed) change(t topic, wanted bool, r *round) {
	if f.topics[t] == wanted {
		return
	}
	word := topicWords[t.kind].subscribe
	if wanted {
		f.topics[t], r.added = true, append(r.added, t)
	} else {
		word = topicWords[t.kind].unsubscribe
		delete(f.topics, t)
	}
	r.names[word] = append(r.names[word], serverChannel(t.name, f.at))
}

// wireRoundEnd changes nothing on a feed, and no server that has one refuses it.
// PING is refused in states that allow SUBSCRIBE, such as after a failed save.
var wireRoundEnd = command.Array("HELLO", "3")

// send follows a round with wireRoundEnd. The round draws only pushes, unless it
// is refused, so the replies before that one's are errors.
func (s *subscriptions) send(f *topicFeed, r *round, done func(*pool.Error)) {
	for word, names := range r.names {
		for _, some := range command.Batches(f.at, names) {
			f.Write(command.Array(append([]string{word}, some...)...))
		}
	}
	f.pending++
	f.Timeout = f.at.Pool.Timeout
	var failure *pool.Error
	var heard stage.Done
	heard = func(result stage.Result) {
		failure = cmp.Or(failure, command.FailureOf(result, "the subscription"))
		if result.Failed && f.pending == 1 { // behind another round, it could not be told whose a reply is
			command.Send(f.Backend, nil, heard) // for the next reply
			return
		}
		f.pending--
		switch {
		case !command.Succeeded(result):
			s.lose(f)
		case failure != nil:
			f.refused = true
			for _, t := range r.added {
				delete(f.topics, t)
			}
		default:
			f.relied = f.relied || r.needed
		}
		if len(f.topics) == 0 && f.pending == 0 && s.forget(f) {
			if f.refused {
				f.Close()
			}
			s.Return(f.Backend)
		}
		done(failure)
	}
	command.Send(f.Backend, wireRoundEnd, heard)
}

// forget takes a feed off the list, and reports whether it was still there.
func (s *subscriptions) forget(f *topicFeed) bool {
	listed := s.feeds[command.KeyspaceOf(f.at)] == f
	if listed {
		delete(s.feeds, command.KeyspaceOf(f.at))
	}
	return listed
}

func (s *subscriptions) lose(f *topicFeed) {
	if !s.forget(f) {
		return
	}
	if f.relied && (len(f.topics) > 0 || !s.leaving) {
		s.abandon("the connection to " + f.at.String() + " was lost")
	}
	f.Close()
}

func (s *subscriptions) stop() {
	feeds := s.feeds
	s.stopped, s.feeds = true, nil
	for _, f := range feeds {
		f.Close()
	}
}

// pushed passes a message on. A server's confirmations carry its own counts, and
// are dropped.
func (s *subscriptions) pushed(f *topicFeed, push resp.Value) {
	words := push.Words()
	if len(words) < 3 {
		return
	}
	kind := topicKind(slices.IndexFunc(topicWords[:], func(w wordsOfKind) bool { return w.message == string(words[0]) }))
	if kind < 0 {
		// Unasked, a Cluster server says this when a channel's slot has left it.
		if string(words[0]) == topicWords[shardChannel].unsubscribe && f.topics[topic{shardChannel, string(words[1])}] {
			s.abandon("a channel's slot has left " + f.at.String())
		}
		return
	}
	t := topic{kind, clientChannel(string(words[1]), f.at)}
	channel, payload := clientChannel(string(words[len(words)-2]), f.at), words[len(words)-1]
	channel, payload = withClientName(channel, payload)
	if !s.leaving && !s.topics[t] || !s.mayHear(channel, payload) {
		return
	}
	// A pattern is on every server, and must hear each message once.
	if kind == channelPattern && !isNotification(channel) && s.Routes().Relayed(channel, f.at) {
		return
	}
	message := resp.AppendBulk(command.VersionOf(s).Aggregate(make([]byte, 0, len(push)), '>', len(words)), topicWords[kind].message, t.name)
	if kind == channelPattern {
		message = resp.AppendBulk(message, channel)
	}
	message = resp.AppendBulk(message, payload)
	switch {
	case s.joining == nil:
		s.Push(message)
	case s.Client().Account.Charge(len(message)):
		s.early = append(s.early, earlyMessage{t, message})
	default:
		s.Overflow()
		s.stop()
	}
}

type earlyMessage struct {
	topic topic
	wire  []byte
}

func (s *subscriptions) releaseEarly() {
	early := s.early
	s.joining, s.early = nil, nil
	for _, message := range early {
		s.Client().Account.Refund(len(message.wire))
		if s.topics[message.topic] {
			s.Push(message.wire)
		}
	}
}
