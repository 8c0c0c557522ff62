package commands

import (
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
)

// A subscriber hears every message, or is closed. Proxies change tables at
// different moments, so it can follow a channel only to a server that it was on
// before any of them published there. A reshard allows that: the subscriber joins
// the coming table's servers before the first barrier, and leaves the old ones last.

func (s *subscriptions) follow() {
	c := s.client
	before, view, slots := s.view, c.View(), s.slots
	if s.view = view; len(s.topics) == 0 || s.stopped {
		return
	}
	retabled := view.Table != before.Table || view.Change != before.Change
	if !retabled && !c.outagesChangedSince(before) {
		return
	}
	s.findFeedsAgain()
	// Which of a pattern's messages are echoes goes by the slots.
	if s.slots = c.slotDigests(); s.counts[channelPattern] > 0 && !slices.Equal(s.slots, slots) {
		s.abandon("the slots of a Cluster have changed")
		return
	}
	for t := range s.topics {
		if cause := s.gapIn(t); cause != "" && !s.fresh[t] {
			s.abandon(cause)
			return
		}
	}
	if retabled {
		release := c.DelayBarrier()
		s.reconcile(slices.Collect(maps.Keys(s.topics)), func(*pool.Error) { release() })
	}
}

// gapIn says why a topic's messages may have gone unheard, or is empty.
func (s *subscriptions) gapIn(t topic) (cause string) {
	for _, from := range s.client.sourcesOf(t) {
		f := s.feeds[from.keyspace()]
		switch listens := f != nil && f.has(t); {
		case listens && s.client.outOfService(from.place) && t.aboutKeys():
			return from.String() + " is out of service" // a stand-in knows its keys by other names
		case listens:
			f.relied = f.relied || from.needed
		case from.needed:
			return "messages now come from " + from.String()
		}
	}
	return ""
}

// findFeedsAgain keeps the feeds whose servers have new names or addresses.
func (s *subscriptions) findFeedsAgain() {
	var places []place
	for _, home := range s.client.homes() {
		places = append(places, placesOf(home)...)
	}
	for _, f := range slices.Collect(maps.Values(s.feeds)) {
		was := f.at.keyspace()
		index := slices.IndexFunc(places, func(at place) bool { return at.keyspace() == was })
		if index < 0 {
			index = slices.IndexFunc(places, f.at.sameStore)
		}
		if index < 0 {
			continue
		}
		if at := places[index]; at.keyspace() == was || s.feeds[at.keyspace()] == nil {
			delete(s.feeds, was)
			f.at, s.feeds[at.keyspace()] = at, f
		}
	}
}

func (c *Client) slotDigests() (digests []uint64) {
	for _, reached := range c.Home().Reach() {
		if reached.IsCluster() {
			digests = append(digests, reached.ShardDigest())
		}
	}
	return digests
}

// abandon closes the client, as a server's failure would, so that it knows to catch up.
func (s *subscriptions) abandon(cause string) {
	if !s.stopped {
		s.stop()
		s.client.Disconnect("it may have missed a message: " + cause)
	}
}
