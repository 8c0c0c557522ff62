package push

import (
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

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
