package push

import (
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A server speaks of a key in a namespace by its stored name, and knows nothing of what
// the namespace's version stands for. These translate.

// maxNamespacedBytes bounds what a tracker remembers. Past it, the client is told to drop everything.
const maxNamespacedBytes = 1 << 20

// namespacedKeys has, for each namespace, the keys that a client may have cached.
type namespacedKeys struct {
	byName map[string]map[string]bool
	size   int
}

// noteNamespaced follows a request that is about to be tracked. The namespace stage has the
// version of each key's namespace tracked too.
func (t *tracker) noteNamespaced(routes command.Routes, cmd *protocol.Command, keys [][]byte) {
	n := &t.namespaced
	for _, key := range keys {
		name := routes.Home.NamespaceOf(key)
		if name == nil {
			continue
		}
		// A stand-in knows the version by another name, and NOLOOP keeps a client's own delete from it.
		if routes.OutOfService(routes.Locate(name)) || len(name) == len(key) && cmd.Is(protocol.Write) {
			t.invalidate(append(t.forgetNamespace(name), key))
			continue
		}
		if n.byName == nil {
			n.byName = map[string]map[string]bool{}
		}
		if n.byName[string(name)] == nil {
			n.byName[string(name)] = map[string]bool{}
		}
		if known := n.byName[string(name)]; !known[string(key)] {
			known[string(key)], n.size = true, n.size+len(key)+command.BookkeepingBytes
		}
	}
	if n.size > maxNamespacedBytes {
		*n = namespacedKeys{}
		t.push(invalidateAll)
	}
}

func (t *tracker) forgetNamespace(name []byte) (keys [][]byte) {
	n := &t.namespaced
	for key := range n.byName[string(name)] {
		keys, n.size = append(keys, []byte(key)), n.size-len(key)-command.BookkeepingBytes
	}
	delete(n.byName, string(name))
	return keys
}

// clientNames takes the keys that a server says have changed.
func (t *tracker) clientNames(stored [][]byte) (keys [][]byte) {
	for _, key := range stored {
		if base, _ := protocol.CutVersion(key); protocol.HoldsVersion(key) {
			keys = append(keys, t.forgetNamespace(base)...)
		} else if !protocol.ServesCounter(key) {
			keys = append(keys, base)
		}
	}
	return keys
}

// versionPrefixes are what a server must broadcast beside prefixes that lie inside a namespace.
func versionPrefixes(home *routing.Pool, prefixes []string) (more []string) {
	for _, prefix := range prefixes {
		if name := home.NamespaceOf([]byte(prefix)); name != nil {
			own := string(name) + protocol.VersionMark
			if !protocol.HasAnyPrefix([]byte(own), prefixes...) && !slices.Contains(more, own) {
				more = append(more, own)
			}
		}
	}
	return more
}

// withClientName takes a message, which may be a notification about a stored name. It
// leaves one about a version or a counter's own keys as it is, and so hidden.
func withClientName(channel string, payload []byte) (string, []byte) {
	switch {
	case protocol.ServesCounter(payload), protocol.ServesCounter([]byte(channel)):
	case strings.HasPrefix(channel, keyeventPrefix) && !protocol.HoldsVersion(payload):
		payload, _ = protocol.CutVersion(payload)
	case strings.HasPrefix(channel, keyspacePrefix) && !protocol.HoldsVersion([]byte(channel)):
		base, _ := protocol.CutVersion([]byte(channel))
		channel = string(base)
	}
	return channel, payload
}

const refusalNamespacedEvents = "ERR a key in a namespace has no keyspace channel of its own; use PSUBSCRIBE with a pattern that ends in *"

// missesStoredNames reports whether a topic names keys in a namespace in a way that their stored names would not match.
func (t topic) missesStoredNames(home *routing.Pool) bool {
	_, key, found := strings.Cut(t.name, "__:")
	if !found || !strings.HasPrefix(t.name, keyspacePrefix) || t.kind == channelPattern && strings.HasSuffix(key, "*") {
		return false
	}
	return home.NamespaceOf([]byte(key)) != nil
}
