// Package verb names the handlers of special commands. A row of a command table
// has a verb, and the proxy finds the handler by it. Commands that are served
// alike share one.
package verb

// ID is a verb.
type ID uint8

// The verbs, by subject.
const (
	None ID = iota

	// The connection and the server.
	Auth
	Hello
	Reset
	Select
	Ping
	Echo
	Info
	Time
	Role
	Cluster
	Asking
	Command
	ConfigGet
	ClientID
	ClientInfo
	GetName
	SetName
	SetInfo

	// Transactions.
	Multi
	Exec
	Discard
	Watch
	Unwatch

	// Scripts and functions.
	Eval
	EvalSHA
	ScriptLoad
	ScriptExists
	ScriptFlush
	FCall
	FunctionChange
	FunctionRestore
	FunctionFlush
	FunctionList

	// Commands that block, by where their timeout is: last, first, or after BLOCK.
	Pop
	MultiPop
	ReadStreams

	// Publishing and subscribing.
	Publish
	Subscribe
	PSubscribe
	SSubscribe
	Unsubscribe
	PUnsubscribe
	SUnsubscribe
	Channels
	NumSub
	NumPat

	// Client-side caching.
	Tracking
	Caching
	TrackingInfo
	GetRedir

	// A whole pool.
	Scan
	DBSize
	RandomKey
	Keys
	Flush
	FlushAll
	Stats

	// Copy is special if it names a database.
	Copy

	// Meta is a memcached meta command, which is special if the proxy must echo its key.
	Meta
	// Mechanisms lists the ways to log in over memcached's binary protocol.
	Mechanisms

	// Count is the number of verbs.
	Count
)
