package memcache

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// manualNotes describe the commands whose rows do not say what becomes of them.
var manualNotes = map[string]struct{ handling, why string }{
	"mg":        {"routed", "Reads one key. With a flag that may change or create the item, it counts as a write."},
	"me":        {"routed", "Describes one key, on its owner."},
	"flush_all": {"whole pool", "Needs `allow: [flush]` on the listener."},
	"stats":     {"whole pool", "The statistics of the servers that answer are merged."},
	"mn":        {"local", "Answered after the connection's earlier requests."},
	"verbosity": {"local", "Accepted with no effect, since clients share the servers."},
	"version":   {"local", "It needs no server."},
	"quit":      {"local", "It needs no server."},
}

func TestManualListsEveryCommand(t *testing.T) {
	var rows []testbed.CommandRow
	for _, row := range commands {
		note, noted := manualNotes[row.Name]
		switch {
		case noted:
		case row.Split != protocol.NoSplit && row.Is(protocol.Write):
			note.handling, note.why = "split", "Reads and touches each key on its owner."
		case row.Split != protocol.NoSplit:
			note.handling, note.why = "split", "Reads each key. For a hot key, a copy or the near cache may answer."
		case row.Is(protocol.Write):
			note.handling, note.why = "routed", "Writes one key, on its owner."
		default:
			t.Errorf("%s needs one of manualNotes", row.Name)
		}
		rows = append(rows, testbed.CommandRow{Name: row.Name, Handling: note.handling, Why: note.why})
	}
	testbed.RequireGenerated(t, "../../../docs/commands.md", "memcached", testbed.CommandTable(rows))
}
