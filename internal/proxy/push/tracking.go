package push

import (
	"bytes"
	"hash/maphash"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Tracking serves one connection's CLIENT TRACKING and its kin.
type Tracking struct {
	client  *Conn
	tracker *tracker // nil while tracking is off
	caching bool     // CLIENT CACHING came just before this command or transaction
}

// NewTracking returns one that is off.
func NewTracking(client *Conn) Tracking { return Tracking{client: client} }

// MayCache reports whether the client keeps replies until it is told to drop them.
func (k *Tracking) MayCache() bool { return k.tracker != nil }

// WillCache reports whether the client may cache what it reads next. In RESP2 it
// could not hear an invalidation.
func (k *Tracking) WillCache() bool {
	t := k.tracker
	return t != nil && t.Client().RESP3 && (!t.optIn || k.caching) && (!t.optOut || !k.caching)
}

// EndCaching follows the command that a CLIENT CACHING was about.
func (k *Tracking) EndCaching() { k.caching = false }

// ForwardTracked routes a request, by way of a tracked connection if it needs one.
func (k *Tracking) ForwardTracked(req *protocol.Request, via command.Via) command.Outcome {
	t := k.tracker
	if t == nil {
		return k.client.Forward(req, via)
	}
	if t.Idle() {
		clear(t.plainKeys[:])
	}
	if !k.follows(req) {
		t.plainKeys.add(req.Keys)
		return t.Forward(req, via)
	}
	// The proxy keeps later requests behind this one, but not this one behind
	// those that are already on the shared connection.
	if t.plainKeys.mayHold(req.Keys) || t.Forward(req, t.via(via)) == command.Wait {
		return command.Wait
	}
	t.cached = true
	return command.Done
}

// follows reports whether a request must go on a connection that is tracked.
func (k *Tracking) follows(req *protocol.Request) bool {
	if !k.client.Client().RESP3 || !slices.ContainsFunc(req.Keys, k.tracker.covers) {
		return false
	}
	writes := req.Command.Is(protocol.Write)
	// A transaction or a script may read as well as write.
	reads := !writes || req.Action != protocol.Forward || req.Prelude > 0
	// A server spares only the connection that wrote.
	return reads && k.WillCache() || writes && k.tracker.noLoop
}

// Revoke follows the reply to reads that no server tracked, so that the client
// does not keep it.
func (k *Tracking) Revoke(keys [][]byte) {
	if k.tracker != nil {
		k.tracker.invalidate(keys)
	}
}

// SetTracking serves CLIENT TRACKING.
func (k *Tracking) SetTracking(req *protocol.Request) command.Outcome {
	c := k.client
	options, refusal := parseTrackingOptions(req.Args[3:])
	switch state := strings.ToLower(string(req.Args[2])); {
	case refusal != "":
		return c.Answer(command.Error(refusal))
	case state == "off":
		return c.Alone(req, func(*command.Task, *protocol.Request) stage.Result {
			k.Reset()
			return command.OK
		})
	case state != "on":
		return c.Answer(command.Error("ERR syntax error"))
	}
	var current *trackingOptions
	if k.tracker != nil {
		current = &k.tracker.trackingOptions
	}
	if refusal := options.extend(current); refusal != "" {
		return c.Answer(command.Error(refusal))
	}
	if current != nil && current.noLoop == options.noLoop && slices.Equal(current.prefixes, options.prefixes) {
		*current = options
		return c.Answer(command.OK)
	}
	return c.Alone(req, func(t *command.Task, _ *protocol.Request) stage.Result { return k.start(t, options) })
}

// start puts new options in force, or keeps the old ones if a server refuses.
func (k *Tracking) start(t *command.Task, options trackingOptions) stage.Result {
	previous, next := k.tracker, newTracker(k.client, options)
	k.tracker = next
	result := next.listen(t)
	if result.Err != nil && k.tracker == next {
		k.tracker, t.AfterAnswer = previous, k.Replan
		next.stop()
	} else if previous != nil {
		if previous.stop(); previous.cached && !options.broadcast {
			t.AfterAnswer = next.flush // what the old connections tracked went with them
		}
	}
	return result
}

// SetCaching serves CLIENT CACHING.
func (k *Tracking) SetCaching(req *protocol.Request) stage.Result {
	yes, no := bytes.EqualFold(req.Args[2], []byte("yes")), bytes.EqualFold(req.Args[2], []byte("no"))
	switch {
	case k.tracker == nil:
		return command.Error("ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or OPTOUT mode enabled")
	case yes && !k.tracker.optIn:
		return command.Error("ERR CLIENT CACHING YES is only valid when tracking is enabled in OPTIN mode.")
	case no && !k.tracker.optOut:
		return command.Error("ERR CLIENT CACHING NO is only valid when tracking is enabled in OPTOUT mode.")
	case !yes && !no:
		return command.Error("ERR syntax error")
	}
	k.caching = true
	return command.OK
}

// GetRedir serves CLIENT GETREDIR.
func (k *Tracking) GetRedir(*protocol.Request) stage.Result {
	if k.tracker == nil {
		return command.Int(-1)
	}
	return command.Int(0)
}

// TrackingInfo serves CLIENT TRACKINGINFO.
func (k *Tracking) TrackingInfo(req *protocol.Request) stage.Result {
	flags, prefixes := []string{"off"}, []string(nil)
	if t := k.tracker; t != nil {
		flags, prefixes = []string{"on"}, t.prefixes
		for _, flag := range []struct {
			name string
			set  bool
		}{
			{"bcast", t.broadcast},
			{"optin", t.optIn}, {"caching-yes", t.optIn && k.caching},
			{"optout", t.optOut}, {"caching-no", t.optOut && k.caching},
			{"noloop", t.noLoop},
		} {
			if flag.set {
				flags = append(flags, flag.name)
			}
		}
	}
	version := command.VersionOf(k.client)
	reply := resp.AppendBulk(version.Map(nil, 3), "flags")
	reply = resp.AppendBulk(version.Aggregate(reply, '~', len(flags)), flags...)
	reply = append(resp.AppendBulk(reply, "redirect"), k.GetRedir(req).Reply...)
	return command.Reply(resp.AppendCommand(resp.AppendBulk(reply, "prefixes"), prefixes...))
}

// Replan follows a change of plan.
func (k *Tracking) Replan() {
	if k.tracker != nil {
		k.tracker.replan()
	}
}

// Detach follows the loss of the fleet, which may move keys unseen.
func (k *Tracking) Detach() {
	if k.tracker != nil {
		k.tracker.flush()
	}
}

// Reset turns tracking off.
func (k *Tracking) Reset() {
	if ended := k.tracker; ended != nil {
		k.tracker, k.caching = nil, false
		ended.stop()
	}
}

// keyFilter holds the keys added to it, and by chance some others.
type keyFilter [64]uint64

var keyFilterSeed = maphash.MakeSeed()

func (f *keyFilter) bit(key []byte) (word *uint64, mask uint64) {
	hash := maphash.Bytes(keyFilterSeed, key)
	return &f[hash/64%uint64(len(f))], 1 << (hash % 64)
}

func (f *keyFilter) add(keys [][]byte) {
	for _, key := range keys {
		word, mask := f.bit(key)
		*word |= mask
	}
}

func (f *keyFilter) mayHold(keys [][]byte) bool {
	return slices.ContainsFunc(keys, func(key []byte) bool {
		word, mask := f.bit(key)
		return *word&mask != 0
	})
}
