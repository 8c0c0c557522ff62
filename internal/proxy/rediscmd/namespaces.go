package rediscmd

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// How a listing shows the keys of namespaces: under their clients' names, and only those
// of the current versions.

// maxPatternSize bounds the work of matching, which is done on the event loop.
const maxPatternSize = 1024

// widenPattern has the servers match stored names too, and leaves the client's own
// pattern to the proxy.
func (l *listing) widenPattern() (refusal stage.Result) {
	if !l.routes.Home.ReachesNamespaces() {
		return refusal
	}
	args := l.req.Args
	for _, at := range resp.PatternsAt(args) {
		if len(args[at]) > maxPatternSize {
			return command.Error(fmt.Sprintf("ERR in a pool with namespaces, a pattern may have at most %d bytes", maxPatternSize))
		}
		l.pattern, args[at] = append([]byte{}, args[at]...), resp.WithAnyEnding(args[at])
	}
	l.req.Wire = command.Array(args...)
	return refusal
}

// withClientNames takes stored names. If a version cannot be read, the listing fails.
func (l *listing) withClientNames(keys [][]byte) (names [][]byte) {
	home := l.routes.Home
	if !home.ReachesNamespaces() {
		return keys
	}
	if l.pattern != nil {
		keys = slices.DeleteFunc(keys, func(key []byte) bool {
			base, _ := protocol.CutVersion(key)
			return !resp.Matches(l.pattern, base)
		})
	}
	versions := l.versionsOf(keys)
	for _, key := range keys {
		base, version := protocol.CutVersion(key)
		if name := home.NamespaceOf(base); (name == nil) == (version == nil) && string(version) == versions[string(name)] {
			names = append(names, base)
		}
	}
	return names
}

// versionsAtOnce keeps a long listing from filling the servers' connections.
const versionsAtOnce = 1024

func (l *listing) versionsOf(keys [][]byte) map[string]string {
	versions := map[string]string{}
	var names [][]byte
	for _, key := range keys {
		base, version := protocol.CutVersion(key)
		name := l.routes.Home.NamespaceOf(base)
		if _, known := versions[string(name)]; !known && name != nil && version != nil && !protocol.HoldsVersion(key) {
			versions[string(name)], names = "", append(names, name)
		}
	}
	for some := range slices.Chunk(names, versionsAtOnce) {
		for i, result := range l.task.All(len(some), func(i int, done stage.Done) { l.readVersion(some[i], done) }) {
			if !command.Succeeded(result) {
				l.failure = &result
				return versions
			}
			versions[string(some[i])] = resp.Value(result.Reply).Text()
		}
	}
	return versions
}

func (l *listing) readVersion(name []byte, done stage.Done) {
	routes := l.Routes() // the stages are those of the newest plan
	if !routes.InForce(routes.Home) {
		done(command.Error("ERR the routing table has no pool for this listener"))
		return
	}
	holder := routes.Home.Route(name)
	key := holder.AppendVersionKey(nil, name)
	l.RunAt(routing.Place{Pool: holder, Server: holder.Place(key)}, command.Array([]byte("GET"), key), done)
}
