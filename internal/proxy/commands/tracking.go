package commands

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// Each new prefix is compared with all others, here as in Redis.
	maxPrefixes    = 1024
	maxPrefixBytes = 1 << 20
)

// tracking serves CLIENT TRACKING and its kin.
type tracking struct {
	stateless
	*tracker      // nil while tracking is off
	caching  bool // CLIENT CACHING came just before this command or transaction
}

type trackingOptions struct {
	broadcast, optIn, optOut, noLoop bool
	prefixes                         []string
}

func (t *tracking) intercepts() bool { return t.tracker != nil }

// MayCache reports whether the client keeps replies until it is told to drop them.
func (c *Client) MayCache() bool { return c.tracking.intercepts() }

func (t *tracking) handle(c *Client, req *protocol.Request) Outcome {
	switch req.Action {
	case protocol.Forward:
		if t.follows(c, req) {
			return c.forward(req, nil)
		}
	case protocol.Special:
		switch req.Command.Name {
		case "client|tracking":
			return t.configure(c, req.Args[2:])
		case "client|caching":
			return t.setCaching(c, req.Args[2])
		case "client|trackinginfo":
			return c.answer(t.info(c.spelling()))
		case "client|getredir":
			return c.answer(redcon.AppendInt(nil, t.redirection()))
		}
	}
	return Pass
}

// served follows each request that a part took, or that all let pass.
func (t *tracking) served(c *Client, req *protocol.Request, outcome Outcome) {
	if t.tracker == nil {
		return
	}
	if outcome == Pass {
		t.plainKeys.add(c, req.Keys)
	}
	if t.caching && !c.transaction.open() && (req.Command == nil || !strings.HasPrefix(req.Command.Name, "client|")) {
		t.caching = false
	}
}

// wanted reports whether the client may cache what it reads next. In RESP2 it
// could not hear an invalidation.
func (t *tracking) wanted(c *Client) bool {
	return t.tracker != nil && c.Client().RESP3 && (!t.optIn || t.caching) && (!t.optOut || !t.caching)
}

// follows reports whether a request must go on a connection that is tracked.
func (t *tracking) follows(c *Client, req *protocol.Request) bool {
	if t.tracker == nil || !c.Client().RESP3 || !slices.ContainsFunc(req.Keys, t.covers) {
		return false
	}
	writes := req.Command.Is(protocol.Write)
	// A transaction or a script may read as well as write.
	reads := !writes || req.Action != protocol.Forward || req.Prelude > 0
	// A server spares only the connection that wrote.
	return reads && t.wanted(c) || writes && t.noLoop
}

// forward routes a request, by way of a tracked connection if it needs one.
func (t *tracking) forward(c *Client, req *protocol.Request, via Via) bool {
	if !t.follows(c, req) {
		if t.tracker != nil {
			t.plainKeys.add(c, req.Keys)
		}
		return c.Forward(req, via)
	}
	// The proxy keeps later requests behind this one, but not this one behind
	// those that are already on the shared connection.
	if t.plainKeys.mayHold(c, req.Keys) || !c.Forward(req, t.via(via)) {
		return false
	}
	t.cached = true
	return true
}

// disown follows the reply to reads that no server tracked, so that the client
// does not keep it.
func (t *tracking) disown(c *Client, keys [][]byte) {
	if t.tracker != nil {
		t.invalidate(c, keys)
	}
}

func (t *tracking) configure(c *Client, args [][]byte) Outcome {
	options, refusal := parseTrackingOptions(args[1:])
	switch state := strings.ToLower(string(args[0])); {
	case refusal != "":
		return c.refuse(refusal)
	case state == "off":
		return c.alone(func() {
			t.reset(c)
			c.finish(stage.Result{Reply: replyOK})
		})
	case state != "on":
		return c.refuse("ERR syntax error")
	}
	var current *trackingOptions
	if t.tracker != nil {
		current = &t.trackingOptions
	}
	if refusal := options.extend(current); refusal != "" {
		return c.refuse(refusal)
	}
	if current != nil && current.noLoop == options.noLoop && slices.Equal(current.prefixes, options.prefixes) {
		t.trackingOptions = options
		return c.ok()
	}
	return c.alone(func() { t.start(c, options) })
}

// start puts new options in force, or keeps the old ones if a server refuses.
func (t *tracking) start(c *Client, options trackingOptions) {
	previous, next := t.tracker, newTracker(c, options)
	t.tracker = next
	next.listen(func(result stage.Result) {
		if result.Err != nil && t.tracker == next {
			t.tracker, previous = previous, next
		}
		if previous != nil {
			previous.stop()
		}
		c.finish(result)
		switch {
		case t.tracker == nil:
		case result.Err != nil:
			t.tracker.replan()
		case previous != nil && previous.cached && !options.broadcast:
			next.flush() // what the old connections tracked went with them
		}
	})
}

func parseTrackingOptions(args [][]byte) (options trackingOptions, refusal string) {
	for i := 0; i < len(args); i++ {
		switch option, more := strings.ToLower(string(args[i])), i+1 < len(args); {
		case option == "bcast":
			options.broadcast = true
		case option == "optin":
			options.optIn = true
		case option == "optout":
			options.optOut = true
		case option == "noloop":
			options.noLoop = true
		case option == "prefix" && more:
			i++
			options.prefixes = append(options.prefixes, string(args[i]))
		case option == "redirect" && more:
			return options, "ERR this proxy does not support REDIRECT; use RESP3, where invalidations come on the same connection"
		default:
			return options, "ERR syntax error"
		}
	}
	return options, ""
}

// extend adds the prefixes of current, which is nil if tracking is off, and
// refuses as Redis does.
func (o *trackingOptions) extend(current *trackingOptions) (refusal string) {
	const turnOff = " before disabling tracking for this client, and then re-enabling it with a different mode."
	var existing []string
	if current != nil {
		existing = current.prefixes
	}
	switch {
	case !o.broadcast && len(o.prefixes) > 0:
		return "ERR PREFIX option requires BCAST mode to be enabled"
	case current != nil && current.broadcast != o.broadcast:
		return "ERR You can't switch BCAST mode on/off" + turnOff
	case o.broadcast && (o.optIn || o.optOut):
		return "ERR OPTIN and OPTOUT are not compatible with BCAST"
	case o.optIn && o.optOut:
		return "ERR You can't specify both OPTIN mode and OPTOUT mode"
	case current != nil && (o.optIn && current.optOut || o.optOut && current.optIn):
		return "ERR You can't switch OPTIN/OPTOUT mode" + turnOff
	}
	all := slices.Concat(existing, o.prefixes)
	if len(all) > maxPrefixes || len(strings.Join(all, "")) > maxPrefixBytes {
		return fmt.Sprintf("ERR a connection may track at most %d prefixes, of %d bytes in all", maxPrefixes, maxPrefixBytes)
	}
	for i, prefix := range o.prefixes {
		const overlap = "ERR Prefix '%s' overlaps with %s prefix '%s'. Prefixes for a single client must not overlap."
		overlaps := func(other string) bool { return strings.HasPrefix(prefix, other) || strings.HasPrefix(other, prefix) }
		if at := slices.IndexFunc(existing, overlaps); at >= 0 {
			return fmt.Sprintf(overlap, prefix, "an existing", existing[at])
		}
		if at := slices.IndexFunc(o.prefixes[i+1:], overlaps); at >= 0 {
			return fmt.Sprintf(overlap, prefix, "another provided", o.prefixes[i+1+at])
		}
	}
	if o.broadcast && len(o.prefixes) == 0 {
		all = append(all, "")
	}
	slices.Sort(all)
	o.prefixes = slices.Compact(all)
	return ""
}

// covers reports whether a change to key could concern the client.
func (o *trackingOptions) covers(key []byte) bool {
	return !o.broadcast || slices.ContainsFunc(o.prefixes, func(prefix string) bool {
		return len(key) >= len(prefix) && string(key[:len(prefix)]) == prefix
	})
}

func (t *tracking) setCaching(c *Client, word []byte) Outcome {
	yes, no := bytes.EqualFold(word, []byte("yes")), bytes.EqualFold(word, []byte("no"))
	switch {
	case t.tracker == nil:
		return c.refuse("ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or OPTOUT mode enabled")
	case yes && !t.optIn:
		return c.refuse("ERR CLIENT CACHING YES is only valid when tracking is enabled in OPTIN mode.")
	case no && !t.optOut:
		return c.refuse("ERR CLIENT CACHING NO is only valid when tracking is enabled in OPTOUT mode.")
	case !yes && !no:
		return c.refuse("ERR syntax error")
	}
	t.caching = true
	return c.ok()
}

func (t *tracking) redirection() int64 {
	if t.tracker == nil {
		return -1
	}
	return 0
}

func (t *tracking) info(s spelling) []byte {
	flags, prefixes := []string{"off"}, []string(nil)
	if t.tracker != nil {
		flags, prefixes = []string{"on"}, t.prefixes
		for _, flag := range []struct {
			name string
			set  bool
		}{
			{"bcast", t.broadcast},
			{"optin", t.optIn}, {"caching-yes", t.optIn && t.caching},
			{"optout", t.optOut}, {"caching-no", t.optOut && t.caching},
			{"noloop", t.noLoop},
		} {
			if flag.set {
				flags = append(flags, flag.name)
			}
		}
	}
	reply := appendBulks(s.pairs(nil, 3), "flags")
	reply = appendBulks(s.aggregate(reply, '~', len(flags)), flags...)
	reply = redcon.AppendInt(appendBulks(reply, "redirect"), t.redirection())
	return resp.AppendCommand(appendBulks(reply, "prefixes"), prefixes...)
}

func (t *tracking) replan(*Client) {
	if t.tracker != nil {
		t.tracker.replan()
	}
}

func (t *tracking) reset(*Client) {
	if tracker := t.tracker; tracker != nil {
		*t = tracking{}
		tracker.stop()
	}
}
