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
	"github.com/cacheproxy/cacheproxy/internal/routing"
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

// inFirstDatabase keeps subscriptions where they are, whatever the client selects.
type inFirstDatabase struct{ Session }

func (s inFirstDatabase) Routes() command.Routes { return s.Session.Routes().First() }

func (p *PubSub) subscriptions() *subscriptions {
	if p.active == nil {
		conn := &Conn{Session: inFirstDatabase{p.client.Session}, MaySee: p.client.MaySee}
		p.active = &subscriptions{Conn: conn, view: p.client.Routes().View, topics: map[topic]bool{}, feeds: map[command.Keyspace]*topicFeed{}}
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
	s, routes := p.subscriptions(), p.client.Routes().First()
	if routes.Detached {
		return stage.Result{Err: errDetached}
	}
	s.slots = routes.SlotDigests()
	_, asked := topicsOf(req)
	if slices.ContainsFunc(asked, func(t topic) bool { return t.missesStoredNames(routes.Home) }) {
		return command.Error(refusalNamespacedEvents)
	}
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

// Replan follows a change of plan.
//
// A subscriber hears every message, or is closed. Proxies change tables at
// different moments, so it can follow a channel only to a server that it was on
// before any of them published there. A reshard allows that: the subscriber joins
// the coming table's servers before the first barrier, and leaves the old ones last.
func (p *PubSub) Replan() {
	s := p.active
	if s == nil {
		return
	}
	routes, before, slots := s.Routes(), s.view, s.slots
	if s.view = routes.View; len(s.topics) == 0 || s.stopped {
		return
	}
	retabled := routes.Table != before.Table || routes.Change != before.Change
	if !retabled && !routes.OutagesChangedSince(before) {
		return
	}
	s.findFeedsAgain(routes)
	// Which of a pattern's messages are relayed goes by the slots.
	if s.slots = routes.SlotDigests(); s.counts[channelPattern] > 0 && !slices.Equal(s.slots, slots) {
		s.abandon("the slots of a Cluster have changed")
		return
	}
	for t := range s.topics {
		if cause := s.gapIn(routes, t); cause != "" && !s.joining[t] { // of which nothing is promised yet
			s.abandon(cause)
			return
		}
	}
	if retabled {
		release := s.DelayBarrier()
		s.reconcile(slices.Collect(maps.Keys(s.topics)), func(stage.Result) { release() })
	}
}

// findFeedsAgain keeps the feeds whose servers have new names or addresses.
func (s *subscriptions) findFeedsAgain(routes command.Routes) {
	var places []routing.Place
	for _, home := range homes(routes) {
		places = append(places, command.Places(home)...)
	}
	for _, f := range slices.Collect(maps.Values(s.feeds)) {
		was := command.KeyspaceOf(f.at)
		index := slices.IndexFunc(places, func(at routing.Place) bool { return command.KeyspaceOf(at) == was })
		if index < 0 {
			index = slices.IndexFunc(places, func(at routing.Place) bool { return command.SameStore(at, f.at) })
		}
		if index < 0 {
			continue
		}
		if is := command.KeyspaceOf(places[index]); is == was || s.feeds[is] == nil {
			delete(s.feeds, was)
			f.at, s.feeds[is] = places[index], f
		}
	}
}

// gapIn says why a topic's messages may have gone unheard, or is empty.
func (s *subscriptions) gapIn(routes command.Routes, t topic) (cause string) {
	for _, from := range sourcesOf(routes, t) {
		f := s.feeds[command.KeyspaceOf(from.Place)]
		switch listens := f != nil && f.topics[t]; {
		case listens && routes.OutOfService(from.Place) && t.aboutKeys():
			return from.String() + " is out of service" // a stand-in knows its keys by other names
		case listens:
			f.relied = f.relied || from.needed
		case from.needed:
			return "messages now come from " + from.String()
		}
	}
	return ""
}

// abandon closes the client, as a server's failure would, so that it knows to catch up.
func (s *subscriptions) abandon(cause string) {
	if !s.stopped {
		s.stop()
		s.Disconnect("it may have missed a message: " + cause)
	}
}
