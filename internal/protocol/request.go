package protocol

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
)

// Action says what the proxy must do with a parsed request.
type Action uint8

const (
	// Incomplete waits for more input.
	Incomplete Action = iota
	// Forward sends Wire to the server that owns Keys.
	Forward
	// Special needs the connection's state or several servers. It has Args and
	// Wire, and Keys if the command has any.
	Special
	// Answer sends Reply, which may be empty, in its turn.
	Answer
	// Close sends Reply in its turn and then ends the connection.
	Close
)

// Request is one parsed client request. Its slices are borrowed.
type Request struct {
	Action Action

	// Command is the table entry, or nil for an unknown command or broken input.
	Command *Command

	// Args are the words of the request, starting with the command's name.
	Args [][]byte

	// Keys are in the order written, duplicates included. A forwarded request
	// with none, such as a script that declares no key, may run on any server.
	Keys [][]byte

	// Wire is the validated request as a backend should see it. It draws
	// exactly one reply, because backend connections are shared.
	Wire []byte

	// Prelude is how many commands in Wire come before the one whose reply
	// counts, as in a transaction. Their replies are dropped. Such a request has
	// no Args.
	Prelude int

	// Reply is the proxy's own answer. When set on a forwarded request, it
	// replaces the backend's.
	Reply []byte

	// Echo is the key as the client wrote it, if the response to a binary request repeats
	// it. If there are several keys, it is the whole burst of quiet gets that named them.
	Echo []byte

	// Quiet means the client wants no reply, even if the request fails.
	Quiet bool

	// Rejected means the proxy refused the request; it counts as an error.
	Rejected bool

	// Unlisted means that it was refused only because the table lacks its command.
	// It has Wire, in case a server knows better.
	Unlisted bool

	// Cause says, for the log, why Close was not the client's own wish. It
	// never holds client bytes.
	Cause string
}

// Clone returns a request that borrows nothing.
func (r *Request) Clone() *Request {
	clone := *r
	clone.Args, clone.Keys, clone.Wire, clone.Reply = CloneWords(r.Args), CloneWords(r.Keys), slices.Clone(r.Wire), slices.Clone(r.Reply)
	clone.Echo = slices.Clone(r.Echo)
	return &clone
}

// CloneWords copies borrowed words.
func CloneWords(words [][]byte) [][]byte {
	clones, all := make([][]byte, len(words)), slices.Concat(words...)
	for i, word := range words {
		clones[i], all = all[:len(word):len(word)], all[len(word):]
	}
	return clones
}

// RenamedArgs returns Args with name's keys in place of the request's own, or nil if
// some key is none of them.
func (r *Request) RenamedArgs(name func(key []byte) []byte) [][]byte {
	args, at := slices.Clone(r.Args), 0
	for _, key := range r.Keys {
		// A value may equal a key, so a key is found by its place in memory.
		offset := slices.IndexFunc(r.Args[at:], func(arg []byte) bool { return len(arg) > 0 && len(key) > 0 && &arg[0] == &key[0] })
		if offset < 0 {
			return nil
		}
		at += offset
		args[at] = name(key)
	}
	return args
}

// A Cut says what to take off a TTL so as to leave at least floor, in any one unit.
type Cut func(ttl, floor int64) int64

// ParseState is all that a Codec remembers about a connection between calls.
// The zero value is a new connection.
type ParseState struct {
	Scanned int // bytes of an unfinished request already checked, never rescanned
	Pending int // RESP: arguments of that request still to come
	Needed  int // memcached: bytes of that whole request, once its line is known
	Discard int // bytes of a refused value still to be dropped

	// Begun is set once the first byte, which tells memcached's text protocol
	// from its binary one, has been seen.
	Begun  bool
	Binary bool
	// Apart keeps quiet binary gets from being joined, so that each can be refused alone.
	Apart bool
	// The response to the latest binary request repeats these.
	Opcode byte
	Opaque uint32
}

// Command is what the proxy knows about a command, whatever the protocol.
type Command struct {
	Name   string // lower case
	Traits Traits
	Split  Split
	Shape  Shape
	Verb   verb.ID // how the proxy serves it, unless that is by its keys alone

	// MaxKeys, unless zero, is the most keys that one request to a backend may
	// hold. A SplitItems request with more is cut into parts, even for one server.
	MaxKeys int

	// FindKeys is set for a command that a server has described. The table lacks
	// it, so Parse cannot find its keys.
	FindKeys func(args [][]byte) [][]byte
}

// Traits describe a command's effect on its keys.
type Traits uint32

const (
	// Write may change a key's value, expiry or existence.
	Write Traits = 1 << iota
	// Lookup fetches values, so its reply counts as hits and misses.
	Lookup
	// Repeatable is a read whose reply depends only on its arguments and its
	// key's value, and so stays the same until the key is written.
	Repeatable
	// Terse has its usual reply left out: a miss for a Lookup, or else a success.
	Terse
	// Script is a Write that may also change keys that it does not name: those that
	// share a hash tag with one that it does, or any on its server if it names none.
	Script
	// Unbounded is a Script that may change any key on its server, whichever it
	// names: a transaction that holds a script with no keys.
	Unbounded

	// Get, Set and Delete are how a cache's clients usually read, store and remove a
	// key's whole value. A Set may create the key.
	Get
	Set
	Delete
	// CacheTTL may store a value with a TTL that can be shortened at the cost of a
	// miss. A command that is made to take or renew a lock lacks it.
	CacheTTL
	// ShowsTokens may have CAS tokens in its reply.
	ShowsTokens
	// HashFields reads the fields of a hash that its arguments name, or else all.
	HashFields
	// KeepsNames must see its keys under their own names: it may answer with them,
	// store them or use them as data, or holds on to them past its own turn.
	KeepsNames
)

// Is reports whether the command has any of the given traits.
func (c *Command) Is(traits Traits) bool { return c.Traits&traits != 0 }

// Split says how a command over several servers is divided and merged.
type Split uint8

const (
	// NoSplit needs all keys on one server.
	NoSplit Split = iota
	// SplitItems merges one item a key, in the order asked: MGET, get.
	SplitItems
	// SplitCount adds up integers: DEL, EXISTS.
	SplitCount
	// SplitStatus succeeds when every part does: MSET.
	SplitStatus
)
