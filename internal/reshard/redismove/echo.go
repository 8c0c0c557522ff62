package redismove

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
)

// Tracking names the keys of every database, so a copy that is written to a source's
// own process comes back as a change: an echo. It cannot be dropped unread, nor
// silenced with NOLOOP, since Redis makes one report of all the writes to a name in
// a turn of its loop, and a client's may be among them. So the key is read again,
// and not written if it is what was copied.

// A digest stands for a key's dump and expiry.
type digest struct {
	dump   [sha256.Size]byte
	expiry int64
}

func (a *Attempt) findEchoes(context.Context) error {
	for _, d := range a.destinations {
		for _, src := range a.sources {
			if id := src.info["run_id"]; id != "" && id == d.info["run_id"] && src.node != d.node {
				d.colocated = append(d.colocated, src)
			}
		}
	}
	return nil
}

// expectEcho notes a copy that is being written, if some source will report that.
func (src *source) expectEcho(to *destination, key, dump []byte, expiry int64) {
	if !slices.ContainsFunc(to.colocated, func(n *source) bool { return n.leaves(key) != nil }) {
		return
	}
	if src.echoing.size > maxListed {
		src.echoing = keyList[digest]{} // which costs each of them one more copy
	}
	src.echoing.put(key, digest{sha256.Sum256(dump), expiry})
}

// isEcho reports whether the destination has the key as it is now, and forgets the key.
func (src *source) isEcho(key, dump []byte, expiry int64) bool {
	copied, expected := src.echoing.keys[string(key)]
	src.echoing.remove(key)
	return expected && copied == digest{sha256.Sum256(dump), expiry}
}

// tooLargeToEcho is for a key that cannot be read at one moment, and so has no digest.
func (a *Attempt) tooLargeToEcho(it item) error {
	return fmt.Errorf("%w: it has a %s of %s, and a key over %s cannot move between databases of one server; "+
		"move the keys by way of another server, or split that one", move.ErrImpossible,
		it.kind, humanize.IBytes(uint64(it.size)), humanize.IBytes(uint64(a.sizes.whole)))
}
