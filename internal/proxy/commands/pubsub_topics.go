package commands

import (
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

type topicKind uint8

const (
	plainChannel topicKind = iota
	channelPattern
	shardChannel
	topicKinds
)

type verbsOfKind struct{ subscribe, unsubscribe, message string }

var topicVerbs = [topicKinds]verbsOfKind{
	plainChannel:   {"subscribe", "unsubscribe", "message"},
	channelPattern: {"psubscribe", "punsubscribe", "pmessage"},
	shardChannel:   {"ssubscribe", "sunsubscribe", "smessage"},
}

// A topic is something that a client can subscribe to.
type topic struct {
	kind topicKind
	name string
}

func (t topic) aboutKeys() bool { return strings.HasPrefix(t.name, notificationStem) }

func topicsOf(kind topicKind, names [][]byte) []topic {
	topics := make([]topic, len(names))
	for i, name := range names {
		topics[i] = topic{kind, string(name)}
	}
	return topics
}

// channelServer is where a channel's messages are published.
func (c *Client) channelServer(channel []byte) place {
	route := c.Locate(channel)
	return place{route.Pool, route.Owner}
}

// isEcho reports whether a message only came to a server over a Cluster's bus.
// A pattern is on every server, and must hear each message once.
func (c *Client) isEcho(channel string, from place) bool {
	return from.pool.IsCluster() && !isNotification(channel) && c.channelServer([]byte(channel)).keyspace() != from.keyspace()
}

// A source is a server on which a subscription belongs.
type source struct {
	place
	// needed means that the subscription is not in effect without it.
	needed bool
}

// sourcesOf lists the servers on which a topic's messages may appear. Proxies
// change tables at different moments, so during a reshard both tables count.
func (c *Client) sourcesOf(t topic) (sources []source) {
	everywhere := t.kind == channelPattern || t.kind == plainChannel && isNotification(t.name)
	add := func(at place) {
		next, inForce := at.keyspace(), c.inForce(at)
		needed := inForce && (!everywhere || !c.outOfService(at))
		known := slices.IndexFunc(sources, func(s source) bool {
			known := s.keyspace()
			return known.address == next.address && (!t.aboutKeys() || known.database == next.database)
		})
		if known < 0 && !inForce { // it may be at another address
			known = slices.IndexFunc(sources, func(s source) bool { return s.sameStore(at) })
		}
		if known < 0 {
			sources = append(sources, source{at, needed})
		} else if needed && !sources[known].needed {
			sources[known] = source{at, needed}
		}
	}
	for _, home := range c.homes() {
		if !everywhere {
			holder := home.Route([]byte(t.name))
			add(place{holder, holder.Place([]byte(t.name))})
			continue
		}
		for _, holder := range home.Reach() {
			for index := range holder.Servers {
				add(place{holder, index})
			}
		}
	}
	return sources
}

// homes are the listener's pool in the table in force, and in a reshard's other.
func (c *Client) homes() []*routing.Pool {
	home, view := c.Home(), c.View()
	if view.Change != nil {
		other := view.Change.Old
		if other == view.Table {
			other = view.Change.New
		}
		if namesake := other.Pool(home.Name); namesake != nil && namesake.Protocol == home.Protocol {
			return []*routing.Pool{home, namesake}
		}
	}
	return []*routing.Pool{home}
}

const (
	notificationStem = "__key"
	keyspacePrefix   = "__keyspace@"
	keyeventPrefix   = "__keyevent@"
)

func isNotification(channel string) bool {
	return strings.HasPrefix(channel, keyspacePrefix) || strings.HasPrefix(channel, keyeventPrefix)
}

// swapDatabase translates, either way, a notification channel or a pattern for
// such: clients know the pool's database as number 0.
func swapDatabase(name string, at place) string {
	if at.pool.Access.Database == 0 || !strings.HasPrefix(name, notificationStem) {
		return name
	}
	head, rest, _ := strings.Cut(name, "@")
	number, tail, found := strings.Cut(rest, "__")
	switch database := strconv.Itoa(at.pool.Access.Database); {
	case found && number == "0":
		return head + "@" + database + "__" + tail
	case found && number == database:
		return head + "@0__" + tail
	}
	return name
}

// mayHear hides notifications about keys that are not the client's to see.
// channel is as the client knows it.
func (c *Client) mayHear(channel string, payload []byte) bool {
	if !isNotification(channel) {
		return true
	}
	if key, found := strings.CutPrefix(channel, keyspacePrefix+"0__:"); found {
		return c.maySee([]byte(key))
	}
	return strings.HasPrefix(channel, keyeventPrefix+"0__:") && c.maySee(payload)
}
