package memcachemove

import (
	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
)

// A mark is set in the CAS tokens that an old owner gives out for moving keys.
// Every server counts its tokens up from one, so a bare token could match another
// version of the key on the new owner. A marked one matches nothing there.
type mark uint64

// markBits are above any count that a server reaches, and spare the sign bit for
// clients that have no unsigned numbers.
const markBits = 0x7fff << 48

// markOf differs by server, so that a token is also useless in a later reshard.
func markOf(place routing.Place) mark {
	return mark(xxhash.Sum64String(place.Pool.Name+" "+bulk.Name(place))&markBits | 1<<62)
}

// strip gives a token as the old owner knows it, if it has this mark.
func (m mark) strip(token uint64) uint64 {
	if mark(token&markBits) == m {
		return token &^ markBits
	}
	return token
}

func (m mark) apply(token uint64) uint64 {
	if token&markBits == 0 {
		return token | uint64(m)
	}
	return token
}

func (m mark) onReplies(done stage.Done) stage.Done {
	return func(result stage.Result) {
		if result.Err == nil && !result.Failed {
			result.Reply = memcache.AppendMappedTokens(nil, result.Reply, m.apply)
		}
		done(result)
	}
}
