package resp

import (
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// manualNotes describe the commands whose rows do not say what becomes of them.
var manualNotes = []struct{ names, handling, why string }{
	{"sort sort_ro", "routed", "Keys must share a server. A `BY` or `GET` pattern with `*` is refused, since the keys it names may be elsewhere."},
	{"xread xreadgroup", "routed", "Keys must share a server. With `BLOCK`, it waits on a connection of its own."},
	{"blpop brpop brpoplpush blmove blmpop bzpopmin bzpopmax bzmpop", "routed", "Keys must share a server. It waits on a connection of its own, so it stalls nobody else."},
	{"multi exec discard watch unwatch", "routed", "The proxy collects a transaction and sends it at `EXEC`. Its keys must share a server; with `allow: [split_transactions]`, each server runs its own part."},
	{"eval evalsha fcall eval_ro evalsha_ro fcall_ro", "routed", "By its declared keys, which must share a server. A server that lacks the script or function is given it."},
	{"publish spublish subscribe ssubscribe unsubscribe sunsubscribe", "routed", "By the channel's name."},
	{"command", "routed", "To any server that is up, so the reply also lists commands that the proxy refuses."},
	{"config|get", "routed", "To any server that is up, for a few [harmless parameters](#what-clients-learn-about-the-server)."},

	{"psubscribe punsubscribe", "whole pool", "A matching channel may be on any server."},
	{"pubsub|channels pubsub|shardchannels pubsub|numsub pubsub|shardnumsub pubsub|numpat", "whole pool", "The servers' answers are merged."},
	{"script|load script|exists function|load function|delete function|restore function|list function|dump", "whole pool", "A script or function may be called on any server."},
	{"scan dbsize randomkey", "whole pool", "Over every server, without the proxy's reserved keys. `SCAN` has one cursor."},
	{"keys", "whole pool", "Needs `allow: [keys]` on the listener, since it stalls every server."},
	{"flushdb flushall script|flush function|flush", "whole pool", "Needs `allow: [flush]` on the listener."},

	{"ping echo quit time", "local", "It needs no server. `TIME` is the proxy's clock."},
	{"hello auth reset client|id client|info client|getname client|setname client|setinfo client|capa", "local", "It concerns the client's own connection."},
	{"client|tracking client|caching client|trackinginfo client|getredir", "local", "Client-side caching: the proxy passes on the servers' invalidations."},
	{"info role", "local", "The pool appears as [one standalone primary](#what-clients-learn-about-the-server)."},
	{"select", "local", "Up to the pool's [`databases`](databases.md)."},
	{"cluster asking", "local", "With [`cluster_mode`](cluster-mode.md). Otherwise refused in a standalone server's words, on which clients fall back to one address."},
	{"readonly readwrite", "local", "Accepted with no effect, since every server is a primary."},

	{"post host:", "refused", "It starts an HTTP request, so the connection is closed."},
}

// explain returns no handling for a command that needs a note and has none.
func explain(row *command) (handling, why string) {
	for _, note := range manualNotes {
		if slices.Contains(strings.Fields(note.names), row.Name) {
			return note.handling, note.why
		}
	}
	if row.action != protocol.Forward {
		reply := parse(NewCodec(roomy), array(strings.ReplaceAll(row.Name, "|", " "))).Reply
		if _, reason, refused := strings.Cut(strings.TrimSpace(string(reply)), "not supported by this proxy: "); refused {
			return "refused", strings.ToUpper(reason[:1]) + reason[1:] + "."
		}
		return "", ""
	}
	effect := "Reads"
	if row.Is(protocol.Write) {
		effect = "Writes"
	}
	switch keys := row.keys; {
	case row.Split != protocol.NoSplit:
		return "split", effect + " each server's keys in a command of its own, so it is not atomic across servers."
	case keys.find != nil || keys.last < 0 || keys.last > keys.first:
		return "routed", effect + " keys that must share a server."
	case keys.last < keys.first:
		return "routed", "Has no key, and goes to the pool's first server."
	case row.Is(protocol.Repeatable):
		return "routed", "Reads one key. For a hot key, a copy or the near cache may answer."
	}
	return "routed", effect + " one key, on its owner."
}

func TestManualListsEveryCommand(t *testing.T) {
	var rows []testbed.CommandRow
	for i := range commands {
		leaves := commands[i].subcommands
		if leaves == nil {
			leaves = commands[i : i+1]
		}
		for _, row := range leaves {
			handling, why := explain(&row)
			if handling == "" {
				t.Errorf("%s needs one of manualNotes", row.Name)
			}
			rows = append(rows, testbed.CommandRow{Name: strings.ToUpper(strings.ReplaceAll(row.Name, "|", " ")), Handling: handling, Why: why})
		}
	}
	testbed.RequireGenerated(t, "../../../docs/commands.md", "redis", testbed.CommandTable(rows))
}
