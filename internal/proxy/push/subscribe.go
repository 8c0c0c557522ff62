package push

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// One connection's subscriptions, of all kinds together.
const (
	maxTopics     = 100_000
	maxTopicBytes = 16 << 20
)

var errDetached = &pool.Error{Failure: pool.Unavailable, Message: "this proxy has lost contact with its fleet"}

// PubSub serves one connection's publishing and subscribing.
type PubSub struct {
	client *Conn
	active *subscriptions // nil until the first command that needs them
}

// NewPubSub returns one with no subscriptions.
func NewPubSub(client *Conn) PubSub { return PubSub{client: client} }

// subscriptions are what one client has subscribed to, and the feeds that carry
// that out. No feed is shared between clients, so the servers' counts are true.
type subscriptions struct {
	*Conn
	view  *plan.View // the last that they followed
	slots []uint64   // the digests of its Clusters

	topics     map[topic]bool
	counts     [topicKinds]int64
	topicBytes int

	// Channels know no databases, except in the names of keyspace notifications.
	feeds   map[command.Keyspace]*topicFeed
	stopped bool

	joining map[topic]bool // until a subscription is confirmed, the topics that it adds; else nil
	early   []earlyMessage // messages that must follow that; the client's account pays
	leaving bool           // the end of one has yet to be confirmed
}

func (p *PubSub) subscriptions() *subscriptions {
	if p.active == nil {
		p.active = &subscriptions{Conn: p.client, view: p.client.Routes().View, topics: map[topic]bool{}, feeds: map[command.Keyspace]*topicFeed{}}
	}
	return p.active
}

// Subscribed reports whether the client has any subscription.
func (p *PubSub) Subscribed() bool { return p.active != nil && len(p.active.topics) > 0 }

// Footprint is roughly the bytes of the subscriptions.
func (p *PubSub) Footprint() int {
	if p.active == nil {
		return 0
	}
	return p.active.topicBytes + len(p.active.topics)*command.BookkeepingBytes
}

// Detach follows the loss of the fleet, which may move channels unseen.
func (p *PubSub) Detach() {
	if p.Subscribed() {
		p.active.abandon(errDetached.Message)
	}
}

// Reset ends all subscriptions.
func (p *PubSub) Reset() {
	if ended := p.active; ended != nil {
		p.active = nil
		ended.stop()
	}
}

// Subscribe confirms once every server has, or else subscribes to nothing.
func (p *PubSub) Subscribe(task *command.Task, req *protocol.Request) stage.Result {
	s, routes := p.subscriptions(), p.client.Routes()
	if routes.Detached {
		return stage.Result{Err: errDetached}
	}
	s.slots = routes.SlotDigests()
	_, asked := topicsOf(req)
	var confirmations []byte
	added := map[topic]bool{}
	for _, t := range asked {
		if s.add(t) {
			added[t] = true
		}
		confirmations = s.confirm(confirmations, topicWords[t.kind].subscribe, t)
	}
	undo := func() {
		for t := range added {
			s.remove(t)
		}
	}
	if len(s.topics) > maxTopics || s.topicBytes > maxTopicBytes {
		undo()
		return command.Error(fmt.Sprintf("ERR a connection may subscribe to at most %d channels and patterns, of %d bytes in all", maxTopics, maxTopicBytes))
	}
	s.joining, task.AfterAnswer = added, s.releaseEarly
	if err := s.join(task, asked); err != nil {
		undo()
		s.reconcile(slices.Collect(maps.Keys(added)), func(stage.Result) {})
		return stage.Result{Err: err}
	}
	return command.Reply(confirmations)
}

// join starts over if the table changes meanwhile, and waits for that if a Cluster
// has moved a channel's slot.
func (s *subscriptions) join(task *command.Task, asked []topic) *pool.Error {
	routes := s.Routes()
	for deadline, moved := routes.Env.Now()+routes.Home.Timeout, false; ; routes = s.Routes() {
		err := task.Await(func(done stage.Done) { s.reconcile(asked, done) }).Err
		if err == nil && s.Routes().Table == routes.Table {
			return nil
		}
		moved = err != nil && (moved || strings.Contains(err.Message, ": MOVED "))
		if err != nil && (!moved || routes.Env.Now() >= deadline || !task.Sleep(minRedial)) {
			return err
		}
	}
}

// Unsubscribe confirms after the last message that a server counted as delivered.
func (p *PubSub) Unsubscribe(task *command.Task, req *protocol.Request) stage.Result {
	s := p.subscriptions()
	kind, asked := topicsOf(req)
	if len(asked) == 0 {
		asked = slices.DeleteFunc(slices.Collect(maps.Keys(s.topics)), func(t topic) bool { return t.kind != kind })
	}
	word := topicWords[kind].unsubscribe
	if version := command.VersionOf(s); len(asked) == 0 {
		head := resp.AppendBulk(version.Aggregate(nil, '>', 3), word)
		return command.Reply(resp.AppendInt(version.Null(head), s.count(kind)))
	}
	var confirmations []byte
	for _, t := range asked {
		s.remove(t)
		confirmations = s.confirm(confirmations, word, t)
	}
	s.leaving = true
	task.Await(func(done stage.Done) { s.reconcile(asked, done) }) // a feed that fails is closed, which serves as well
	s.leaving = false
	return command.Reply(confirmations)
}

func (s *subscriptions) confirm(dst []byte, word string, t topic) []byte {
	return resp.AppendInt(resp.AppendBulk(command.VersionOf(s).Aggregate(dst, '>', 3), word, t.name), s.count(t.kind))
}

// count is as in Redis, which counts sharded channels apart from the rest.
func (s *subscriptions) count(kind topicKind) int64 {
	if kind == shardChannel {
		return s.counts[shardChannel]
	}
	return s.counts[plainChannel] + s.counts[channelPattern]
}

func (s *subscriptions) add(t topic) (added bool) {
	if s.topics[t] {
		return false
	}
	s.topics[t] = true
	s.counts[t.kind]++
	s.topicBytes += len(t.name)
	return true
}

func (s *subscriptions) remove(t topic) {
	if s.topics[t] {
		delete(s.topics, t)
		s.counts[t.kind]--
		s.topicBytes -= len(t.name)
	}
}
