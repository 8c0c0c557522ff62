package simulation

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// counterKey is only ever incremented, and only in Redis.
const counterKey = "n"

var storedKeys = append([]string{counterKey}, keys...)

// A counter knows what each increment may answer. With no other under way and
// none failed, that is one number.
type counter struct {
	sent, highest int
	answered      map[int]bool
	err           error
}

func startIncrement(w *world) bool {
	r := w.newRequest(&history.Op{Kind: history.Write, Key: counterKey}, testbed.Command("INCR", counterKey))
	if r == nil || w.protocol != protocol.Redis {
		return false
	}
	c := &w.counter
	least := c.highest + 1
	c.sent++
	r.heard = func(reply []byte) {
		if w.losses.ever[counterKey] {
			return
		}
		w.seen["checked increment"]++
		n, _ := strconv.Atoi(strings.Trim(string(reply), ":\r\n"))
		if c.err == nil && (n < least || n > c.sent || c.answered[n]) {
			c.err = fmt.Errorf("an increment gave %q, not a new number from %d to %d\n%s", reply, least, c.sent, w.stepsBefore(w.now, 60))
		}
		c.highest, c.answered[n] = max(c.highest, n), true
	}
	r.begin()
	return true
}
