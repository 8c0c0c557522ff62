package memcache

import (
	"math"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
)

// syntax names a family of commands whose lines are read alike.
type syntax uint8

const (
	retrieval      syntax = iota // get <key>*
	touchRetrieval               // gat <exptime> <key>*
	storage                      // set <key> <flags> <exptime> <bytes> [noreply], then data
	checkedStorage               // cas <key> <flags> <exptime> <bytes> <unique> [noreply], then data
	deletion                     // delete <key> [0] [noreply]
	arithmetic                   // incr <key> <delta> [noreply]
	touch                        // touch <key> <exptime> [noreply]
	meta                         // mg <key> <flag>*
	metaStorage                  // ms <key> <bytes> <flag>*, then data
	metaDebug                    // me <key> [b]
	metaNoOp                     // answered by the proxy
	version                      // answered by the proxy
	verbosity                    // answered by the proxy, and has no effect
	quit                         // closes without a reply
	flush                        // flush_all [delay] [noreply], for every server
	statistics                   // stats [group], of every server
)

// exptimeAt has the word that holds a family's exptime, if it has one and is not meta.
var exptimeAt = map[syntax]int{touchRetrieval: 1, touch: 2, storage: 3, checkedStorage: 3}

// command is a row of the command table.
type command struct {
	protocol.Command
	syntax syntax

	// minWords and maxWords count the name, and bound what is not an ERROR.
	minWords, maxWords int

	// noreplyFrom is the fewest words with which a final "noreply" silences the
	// reply, or zero if it never does.
	noreplyFrom int

	meta *metaRules
}

const anyNumber = math.MaxInt

// touchRetrievalKeys keeps a gat or gats line within 1,024 bytes. memcached
// closes a connection that holds a longer unfinished line (2,048 bytes in later
// releases) unless it is a get or gets, and TCP may cut a line anywhere.
const touchRetrievalKeys = (1024 - len("gats -2147483648\r\n")) / (maxKeyLength + len(" "))

// commands is searched in order, so the busiest come first.
var commands = [...]command{
	fetch("get"),
	fetch("gets").with(protocol.ShowsTokens),
	write("set", storage, 5, 6).with(protocol.Set | protocol.CacheTTL),
	write("delete", deletion, 2, 4).with(protocol.Delete),
	write("add", storage, 5, 6).with(protocol.Set),
	write("incr", arithmetic, 3, 4),
	write("decr", arithmetic, 3, 4),
	write("cas", checkedStorage, 6, 7).with(protocol.CacheTTL),
	write("touch", touch, 3, 4),
	fetchAndTouch("gat"),
	fetchAndTouch("gats").with(protocol.ShowsTokens),
	write("replace", storage, 5, 6).with(protocol.CacheTTL),
	write("append", storage, 5, 6),
	write("prepend", storage, 5, 6),
	metaRow("mg", meta, "bcCfhklOstuvENRT", protocol.Lookup),
	metaRow("ms", metaStorage, "bcCEFIkMNOsT", protocol.Write|protocol.Set),
	metaRow("md", meta, "bCEFIkOTx", protocol.Write|protocol.Delete),
	metaRow("ma", meta, "bcCDEJkMNOtTv", protocol.Write),
	local("mn", metaNoOp),
	{Command: protocol.Command{Name: "me", Traits: protocol.ShowsTokens, Shape: protocol.Meta}, syntax: metaDebug, minWords: 1, maxWords: anyNumber},

	local("version", version),
	local("quit", quit),
	{Command: protocol.Command{Name: "verbosity"}, syntax: verbosity, minWords: 2, maxWords: 3, noreplyFrom: 2},

	{Command: protocol.Command{Name: "flush_all", Verb: verb.Flush}, syntax: flush, minWords: 1, maxWords: 3, noreplyFrom: 2},
	{Command: protocol.Command{Name: "stats", Verb: verb.Stats}, syntax: statistics, minWords: 1, maxWords: anyNumber},
}

// An oversized set or ms is turned into a delete.
var (
	setCommand        = lookup([]byte("set"))
	deleteCommand     = lookup([]byte("delete"))
	metaDeleteCommand = lookup([]byte("md"))
)

func fetch(name string) command {
	return command{
		Command: protocol.Command{
			Name:   name,
			Traits: protocol.Lookup | protocol.Repeatable | protocol.Get,
			Split:  protocol.SplitItems,
			Shape:  protocol.NamedItems,
		},
		syntax: retrieval, minWords: 2, maxWords: anyNumber,
	}
}

func fetchAndTouch(name string) command {
	row := fetch(name)
	row.Traits = protocol.Lookup | protocol.Write
	row.MaxKeys = touchRetrievalKeys
	row.syntax = touchRetrieval
	return row
}

// write describes a single-key write. Its second word is the key, even when it
// reads "noreply".
func write(name string, syntax syntax, minWords, maxWords int) command {
	return command{
		Command: protocol.Command{Name: name, Traits: protocol.Write},
		syntax:  syntax, minWords: minWords, maxWords: maxWords, noreplyFrom: 3,
	}
}

func local(name string, syntax syntax) command {
	return command{Command: protocol.Command{Name: name}, syntax: syntax, minWords: 1, maxWords: anyNumber}
}

func (cmd command) with(traits protocol.Traits) command {
	cmd.Traits |= traits
	return cmd
}

// lookup returns the row for a name, or nil. Names are case-sensitive.
func lookup(name []byte) *command {
	for i := range commands {
		if commands[i].Name == string(name) {
			return &commands[i]
		}
	}
	return nil
}
