package push

import (
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

type topicKind int

const (
	plainChannel topicKind = iota
	channelPattern
	shardChannel
	topicKinds
)

// wordsOfKind start the requests to a server, and its pushes.
type wordsOfKind struct{ subscribe, unsubscribe, message string }

var topicWords = [topicKinds]wordsOfKind{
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

func topicsOf(req *protocol.Request) (kind topicKind, topics []topic) {
	switch req.Command.Verb {
	case verb.PSubscribe, verb.PUnsubscribe:
		kind = channelPattern
	case verb.SSubscribe, verb.SUnsubscribe:
		kind = shardChannel
	}
	for _, name := range req.Args[1:] {
		topics = append(topics, topic{kind, string(name)})
	}
	return kind, topics
}

// A source is a server on which a subscription belongs.
type source struct {
	routing.Place
	// needed means that the subscription is not in effect without it.
	needed bool
}

// sourcesOf lists the servers on which a topic's messages may appear. Proxies
// change tables at different moments, so during a reshard both tables count.
func sourcesOf(routes command.Routes, t topic) (sources []source) {
	everywhere := t.kind == channelPattern || t.kind == plainChannel && isNotification(t.name)
	add := func(at routing.Place) {
		inForce := routes.InForce(at.Pool)
		needed := inForce && (!everywhere || !routes.OutOfService(at))
		known := slices.IndexFunc(sources, func(s source) bool {
			return s.Address() == at.Address() && (!t.aboutKeys() || s.Pool.Access.Database == at.Pool.Access.Database)
		})
		if known < 0 && !inForce { // it may be at another address
			known = slices.IndexFunc(sources, func(s source) bool { return command.SameStore(s.Place, at) })
		}
		if known < 0 {
			sources = append(sources, source{at, needed})
		} else if needed && !sources[known].needed {
			sources[known] = source{at, needed}
		}
	}
	for _, home := range homes(routes) {
		if !everywhere {
			add(command.Locate(home, []byte(t.name)))
			continue
		}
		for _, at := range command.Places(home) {
			add(at)
		}
	}
	return sources
}

// homes are the listener's pool in the table in force, and in a reshard's other.
func homes(routes command.Routes) []*routing.Pool {
	home := routes.Home
	if routes.Change != nil {
		other := routes.Change.Old
		if other == routes.Table {
			other = routes.Change.New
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

// serverChannel translates a notification channel, or a pattern for such: clients know
// the pool's first database as number 0.
func serverChannel(name string, at routing.Place) string {
	return renumber(name, at.Pool.FirstDatabase())
}

// clientChannel undoes serverChannel.
func clientChannel(name string, at routing.Place) string {
	return renumber(name, -at.Pool.FirstDatabase())
}

func renumber(name string, by int) string {
	if by == 0 {
		return name
	}
	head, database, tail, found := cutDatabase(name)
	if !found {
		return name
	}
	return head + "@" + strconv.Itoa(database+by) + "__" + tail
}

// cutDatabase divides a name such as __keyspace@0__:key.
func cutDatabase(name string) (head string, database int, tail string, found bool) {
	if !strings.HasPrefix(name, notificationStem) {
		return "", 0, "", false
	}
	head, rest, _ := strings.Cut(name, "@")
	digits, tail, found := strings.Cut(rest, "__")
	database, _ = strconv.Atoi(digits)
	return head, database, tail, found && strconv.Itoa(database) == digits
}

// mayHear hides notifications about keys that are not the client's to see.
// channel is as the client knows it.
func (c *Conn) mayHear(channel string, payload []byte) bool {
	if !isNotification(channel) {
		return true
	}
	_, database, tail, found := cutDatabase(channel)
	subject, whole := strings.CutPrefix(tail, ":")
	switch {
	case !found || !whole || database < 0 || database >= c.Routes().Home.Databases:
		return false
	case strings.HasPrefix(channel, keyspacePrefix):
		return c.MaySee([]byte(subject))
	}
	return c.MaySee(payload)
}
