package commands

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// One connection's subscriptions, of all kinds together.
const (
	maxTopics     = 100_000
	maxTopicBytes = 16 << 20
)

var errDetached = &pool.Error{Failure: pool.Unavailable, Message: "this proxy has lost contact with its fleet"}

// subscriber serves publishing and subscribing.
type subscriber struct {
	stateless
	*subscriptions // nil until the first command that needs them
}

func (s *subscriber) intercepts() bool { return s.subscriptions != nil && len(s.topics) > 0 }

func (s *subscriber) footprint() int {
	if s.subscriptions == nil {
		return 0
	}
	return s.topicBytes + len(s.topics)*bookkeepingBytes
}

func (s *subscriber) handle(c *Client, req *protocol.Request) Outcome {
	if req.Command == nil || req.Rejected || c.transaction.open() {
		return Pass
	}
	name := req.Command.Name
	for kind, verbs := range topicVerbs {
		switch name {
		case verbs.subscribe:
			return c.alone(func() { s.of(c).subscribe(topicsOf(topicKind(kind), req.Args[1:])) })
		case verbs.unsubscribe:
			return c.alone(func() { s.of(c).unsubscribe(topicKind(kind), req.Args[1:]) })
		}
	}
	if c.onlyListens() {
		return c.whileSubscribed(req)
	}
	switch name {
	case "publish", "spublish":
		return c.forward(req, func(op *stage.Op, _ stage.Handler, done stage.Done) { c.publish(op.Args, done) })
	case "pubsub|channels", "pubsub|shardchannels":
		return c.alone(func() { c.listChannels(req.Args) })
	case "pubsub|numsub", "pubsub|shardnumsub":
		return c.alone(func() { c.countSubscribers(req.Args) })
	case "pubsub|numpat":
		return c.alone(func() { c.countPatterns(req.Wire) })
	}
	return Pass
}

// onlyListens reports RESP2's subscribed mode, in which any array could be taken
// for a message.
func (c *Client) onlyListens() bool { return c.subscriber.intercepts() && !c.Client().RESP3 }

func (c *Client) whileSubscribed(req *protocol.Request) Outcome {
	switch req.Command.Name {
	case "quit", "reset":
		return Pass
	case "ping":
		var payload []byte
		if len(req.Args) > 1 {
			payload = req.Args[1]
		}
		return c.answer(bulkArray([]byte("pong"), payload))
	}
	return c.refuse("ERR Can't execute '" + req.Command.Name + "': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context")
}

// publish sends a PUBLISH or SPUBLISH past the stages, since a channel is no key.
// Its server knows every pattern too, so its count is the whole fleet's.
func (c *Client) publish(args [][]byte, done stage.Done) {
	at := c.channelServer(args[1])
	if c.outOfService(at) { // subscribers do not listen there
		done(stage.Result{Err: errOutOfService(at)})
		return
	}
	wire := bulkArray(args[0], []byte(swapDatabase(string(args[1]), at)), args[2])
	c.Env().Server(at.pool, at.index).Send(c.Client(), wire, protocol.Single, done)
}

func (s *subscriber) of(c *Client) *subscriptions {
	if s.subscriptions == nil {
		s.subscriptions = &subscriptions{client: c, view: c.View(), topics: map[topic]struct{}{}, feeds: map[keyspace]*topicFeed{}}
	}
	return s.subscriptions
}

func (s *subscriber) replan(*Client) {
	if s.subscriptions != nil {
		s.follow()
	}
}

func (s *subscriber) reset(*Client) {
	if ended := s.subscriptions; ended != nil {
		s.subscriptions = nil
		ended.stop()
	}
}

// subscribe confirms once every server has, or else subscribes to nothing.
func (s *subscriptions) subscribe(asked []topic) {
	c := s.client
	if c.Detached() {
		c.finish(stage.Result{Err: errDetached})
		return
	}
	s.slots = c.slotDigests()
	var confirmations []byte
	var added []topic
	for _, t := range asked {
		if s.add(t) {
			added = append(added, t)
		}
		confirmations = s.confirm(confirmations, topicVerbs[t.kind].subscribe, t)
	}
	undo := func() {
		for _, t := range added {
			s.remove(t)
		}
	}
	if len(s.topics) > maxTopics || s.topicBytes > maxTopicBytes {
		undo()
		c.refuse(fmt.Sprintf("ERR a connection may subscribe to at most %d channels and patterns, of %d bytes in all", maxTopics, maxTopicBytes))
		c.Resume()
		return
	}
	s.joining, s.fresh = true, make(map[topic]bool, len(added))
	for _, t := range added {
		s.fresh[t] = true
	}
	s.join(asked, c.Env().Now()+c.Home().Timeout, func(err *pool.Error) {
		if err != nil {
			undo()
			s.reconcile(added, func(*pool.Error) {})
		}
		c.finish(stage.Result{Reply: confirmations, Err: err})
		s.releaseEarly()
	})
}

// join starts over if the table changes meanwhile, and waits for that if a Cluster
// has moved a channel's slot.
func (s *subscriptions) join(asked []topic, deadline time.Duration, done func(*pool.Error)) {
	c, moved := s.client, false
	var try func()
	try = func() {
		table := c.View().Table
		s.reconcile(asked, func(err *pool.Error) {
			moved = err != nil && (moved || strings.Contains(err.Message, ": MOVED "))
			switch {
			case moved && c.Env().Now() < deadline:
				c.Later(minRedial, try)
			case err == nil && c.View().Table != table:
				try()
			default:
				done(err)
			}
		})
	}
	try()
}

// unsubscribe confirms after the last message that a server counted as delivered.
func (s *subscriptions) unsubscribe(kind topicKind, names [][]byte) {
	c, verb, asked := s.client, topicVerbs[kind].unsubscribe, topicsOf(kind, names)
	if len(asked) == 0 {
		asked = slices.DeleteFunc(slices.Collect(maps.Keys(s.topics)), func(t topic) bool { return t.kind != kind })
	}
	var confirmations []byte
	for _, t := range asked {
		s.remove(t)
		confirmations = s.confirm(confirmations, verb, t)
	}
	if len(asked) == 0 {
		head := appendBulks(c.spelling().aggregate(nil, '>', 3), verb)
		confirmations = redcon.AppendInt(c.spelling().null(head), s.count(kind))
	}
	s.leaving = true
	s.reconcile(asked, func(*pool.Error) { // a feed that fails is closed, which serves as well
		s.leaving = false
		c.finish(stage.Result{Reply: confirmations})
	})
}

func (s *subscriptions) confirm(dst []byte, verb string, t topic) []byte {
	return redcon.AppendInt(appendBulks(s.client.spelling().aggregate(dst, '>', 3), verb, t.name), s.count(t.kind))
}

// count is as in Redis, which counts sharded channels apart from the rest.
func (s *subscriptions) count(kind topicKind) int64 {
	if kind == shardChannel {
		return s.counts[shardChannel]
	}
	return s.counts[plainChannel] + s.counts[channelPattern]
}

func (s *subscriptions) has(t topic) bool {
	_, found := s.topics[t]
	return found
}

func (s *subscriptions) add(t topic) (added bool) {
	if s.has(t) {
		return false
	}
	s.topics[t] = struct{}{}
	s.counts[t.kind]++
	s.topicBytes += len(t.name)
	return true
}

func (s *subscriptions) remove(t topic) {
	if s.has(t) {
		delete(s.topics, t)
		s.counts[t.kind]--
		s.topicBytes -= len(t.name)
	}
}
