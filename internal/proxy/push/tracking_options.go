package push

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// Each new prefix is compared with all others, here as in Redis.
	maxPrefixes    = 1024
	maxPrefixBytes = 1 << 20
)

type trackingOptions struct {
	broadcast, optIn, optOut, noLoop bool
	prefixes                         []string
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
	return !o.broadcast || protocol.HasAnyPrefix(key, o.prefixes...)
}

// request leaves out OPTIN and OPTOUT, which the choice of connection settles.
func (o *trackingOptions) request(home *routing.Pool) []byte {
	words := []string{"CLIENT", "TRACKING", "ON"}
	if o.noLoop {
		words = append(words, "NOLOOP")
	}
	if o.broadcast {
		words = append(words, "BCAST")
	}
	if o.broadcast && o.prefixes[0] != "" {
		for _, prefix := range slices.Concat(o.prefixes, versionPrefixes(home, o.prefixes)) {
			words = append(words, "PREFIX", prefix)
		}
	}
	return command.Array(words...)
}
