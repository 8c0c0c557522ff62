package proxy

import (
	"time"
	"unsafe"

	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// request is a client's place in line for one reply. With hundreds in flight,
// cache misses are most of what one costs outside the kernel. So here and in part,
// what a plain request uses comes first, and a flag says when the rest is in use.
type request struct {
	session *session
	next    *request
	command *protocol.Command
	stats   *poolCounters
	since   time.Duration
	trace   *trace // nil while the slow log is off

	failure   *pool.Error // the first that any part met
	pending   int         // parts not yet answered
	failed    bool        // a part's reply is an error
	silent    bool        // the backend's reply is not for the client
	endsBatch bool        // the last of the requests that came in one read
	finished  bool
	split     bool         // it has parts
	guarding  bool         // it has guarded
	entered   bool         // those are in the worker's guards
	reply     buffer.Queue // kept here until earlier requests have finished

	whole part // the only part, unless the request is split

	parts   []*part  // one for each server
	order   []int32  // for each key, the index of its part
	unsent  [][]byte // the requests of the last parts, while they are paced
	sending bool     // inside sendPaced
	guarded []uint64 // hashes of the keys that later requests must wait for

	ticket memcache.Ticket // only in the binary protocol
}

// The bytes at the front of a request that a plain one uses: to be delivered,
// and in all.
const (
	deliverySize     = unsafe.Offsetof(request{}.whole)
	plainRequestSize = deliverySize + unsafe.Offsetof(part{}.call) + pool.PlainCallSize
)

// part is what one server is asked for a request.
type part struct {
	request  *request
	server   *serverRoute
	claimed  bool
	steered  bool // if it is claimed: by the short cut
	sampled  bool // it has samples
	sighted  bool // it has sightings
	observed bool // it has written
	watched  bool // it has asked
	call     pool.Call

	via       command.Via // while it is claimed and unsent
	onResult  stage.Done  // receiveResult, bound once
	steering  *steering   // nil until it is first steered
	samples   []sample
	sightings *sighting
	written   writtenKeys
	asked     []byte // the request, for a stage.MissWatcher
	metaMiss  []byte // only under on_read_error: miss

	// Only for a split request:
	open      **part // where it is noted while keys may still join it
	index     int32
	positions []int // of its keys among the request's
	merged    int   // items already moved to the request's reply
	failure   *pool.Error
	reply     buffer.Queue
}

// values is how many the part asks for, counting any other reply as one.
func (p *part) values() int { return max(p.call.Exchange.Keys, 1) }
