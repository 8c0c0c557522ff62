package copies

import (
	"fmt"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// memcachedDialect keeps a copy as one item. Its record is the owner's reply to
// an mg, so it carries the owner's flags and CAS token and serves get, gets
// and mg alike. A placeholder is a lease, and its token the lease's own CAS token.
type memcachedDialect struct {
	// seconds is rounded up. The server's clock ticks in seconds, so a placeholder
	// and then its record last under twice that, less one.
	seconds     int64
	lookUpFlags string
	wire        []byte
}

func newMemcachedDialect(ttl time.Duration) *memcachedDialect {
	seconds := int64((ttl + time.Second - 1) / time.Second)
	return &memcachedDialect{seconds: seconds, lookUpFlags: fmt.Sprintf(" v c N%d\r\n", seconds)}
}

func (d *memcachedDialect) line(command string, key []byte, rest string) []byte {
	d.wire = append(append(append(d.wire[:0], command...), key...), rest...)
	return d.wire
}

func (*memcachedDialect) question(dst []byte, _ *stage.Op) []byte { return dst }

// lookUp also claims a vacant copy.
func (d *memcachedDialect) lookUp(at entry) request {
	return request{d.line("mg ", at.name, d.lookUpFlags), protocol.Meta}
}

func (d *memcachedDialect) claim(at entry) (request, token) { return d.lookUp(at), 0 }

func (*memcachedDialect) found(reply []byte) (finding, []byte, token) {
	switch item, ok := memcache.ParseMetaItem(reply); {
	case !ok || !item.Found || item.CAS == 0: // a server run with -C cannot fence a fill
		return unusable, nil, 0
	case item.Won:
		return claimed, nil, token(item.CAS)
	case item.Leased:
		return awaited, nil, 0
	default:
		return held, item.Value, 0
	}
}

func (d *memcachedDialect) swap(at entry, placeholder token, record []byte) request {
	wire := fmt.Appendf(nil, "ms %s %d C%d T%d\r\n%s\r\n", at.name, len(record), placeholder, d.seconds, record)
	return request{wire, protocol.Meta}
}

func (d *memcachedDialect) clear(name []byte) request {
	return request{d.line("delete ", name, "\r\n"), protocol.Single}
}

func (*memcachedDialect) heartbeat() []byte { return new(memcache.Codec).Heartbeat() }

func (d *memcachedDialect) raiseBar(name []byte, life time.Duration) request {
	return request{d.line("add ", name, fmt.Sprintf(" 0 %d 0\r\n\r\n", life/time.Second)), protocol.Single}
}

func (d *memcachedDialect) askBar(name []byte) request {
	return request{d.line("mg ", name, " t\r\n"), protocol.Meta}
}

func (*memcachedDialect) barLeft(reply []byte) (time.Duration, bool) {
	word, _ := memcache.ReplyFlag(reply, 't')
	ttl, err := strconv.ParseUint(string(word), 10, 32)
	if err != nil {
		return forever, string(reply) != "EN\r\n"
	}
	return lifeOf(int64(ttl)+1, time.Second), true // the clock may have ticked just after it was raised
}

func (*memcachedDialect) lifeQuery(*stage.Op) []byte { return nil }

func (*memcachedDialect) life(record []byte) time.Duration {
	switch item, ok := memcache.ParseMetaItem(record); {
	case !ok || item.Leased:
		return 0
	case item.TTL == -1:
		return forever
	default:
		return lifeOf(item.TTL-1, time.Second) // the clock may be about to tick
	}
}

func (d *memcachedDialect) ownerRead(op *stage.Op) []byte {
	d.wire = memcache.AppendMetaLine(d.wire[:0], "mg", op.Keys[0], " v f c t")
	return d.wire
}

func (*memcachedDialect) undoRead(op *stage.Op, record []byte) []byte {
	return memcache.ReturnLease(op.Keys[0], record)
}

func (*memcachedDialect) personal(reply []byte) bool { return memcache.IsLeased(reply) }

func (*memcachedDialect) reply(buffer *[]byte, op *stage.Op, record []byte) []byte {
	item, ok := memcache.ParseMetaItem(record)
	switch {
	case !ok:
		return nil
	case op.Command.Shape != protocol.Meta:
		*buffer = item.AppendRetrieval((*buffer)[:0], op.Keys[0], op.Command.Name == "gets")
	case item.Leased: // only the owner can say whose lease it is
		return nil
	default:
		*buffer = item.AppendMeta((*buffer)[:0], op.Args)
	}
	return *buffer
}
