package store

import (
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Records is the Layout that keeps the replies to reads of one key under another.
// A record is the owner's reply to Read, as it came, or else Refusal. Deleting the
// key removes all its records and placeholders, which is also what Release does.
type Records interface {
	Layout
	// Field appends what tells op from other reads that need other records.
	Field(dst []byte, op *stage.Op) []byte
	// LookUp gives Found, Pending or Absent. It may instead claim a vacant slot, and
	// give Claimed. It allocates nothing, and its Wire is valid until the next.
	LookUp(at Slot) Request
	// Read asks the owner for the record of its op, and for how long that stays true
	// without a write.
	Read(owner Chain, then func(record stage.Result, life time.Duration))
	// Answer makes op's reply from a record, perhaps in *buffer, or returns nil if the
	// record is damaged or cannot answer op.
	Answer(buffer *[]byte, op *stage.Op, record []byte) []byte
	// Reserve makes a key exist for so long, unless it does already. It needs no rights
	// on the server that a fill does not.
	Reserve(key []byte, ttl time.Duration) Request
}

// Refusal is stored for a reply that must not be copied, so that every loop of the
// fleet learns it from one look. It is no valid reply in either protocol.
const Refusal = "refused"

// memcachedRecords keeps one record in one item. That is the reply to an mg, so it
// carries the owner's flags and CAS token and serves get, gets and mg alike.
type memcachedRecords struct {
	lookUpFlags, swapFlags string
	wire                   []byte
}

// Records rounds ttl up. The server's clock ticks in seconds, so a placeholder and
// then its record last under twice that, less one.
func (memcached) Records(ttl time.Duration) Records {
	seconds := int64((ttl + time.Second - 1) / time.Second)
	return &memcachedRecords{lookUpFlags: fmt.Sprintf(" v c N%d\r\n", seconds), swapFlags: fmt.Sprintf(" T%d", seconds)}
}

func (*memcachedRecords) Field(dst []byte, _ *stage.Op) []byte { return dst }

func (m *memcachedRecords) LookUp(at Slot) Request {
	m.wire = append(append(append(m.wire[:0], "mg "...), at.Key...), m.lookUpFlags...)
	return Request{Wire: m.wire, Shape: protocol.Meta, decode: metaClaim}
}

func (m *memcachedRecords) Claim(at Slot) Request          { return m.LookUp(at) }
func (*memcachedRecords) Release(at Slot, _ Token) Request { return memcached{}.Delete(at.Key) }

func (m *memcachedRecords) Swap(at Slot, token Token, record Item) Request {
	return metaSwap(at.Key, token, m.swapFlags, record.Value)
}

func (*memcachedRecords) Reserve(key []byte, ttl time.Duration) Request {
	return add(key, Item{TTL: ttl})
}

func (*memcachedRecords) Read(owner Chain, then func(stage.Result, time.Duration)) {
	request := metaRead(metaItem, owner.Op.Keys[0], " v f c t")
	request.send(owner.Op.Client, owner, func(record stage.Result) {
		if IsPersonal(record) {
			then(record, 0)
		} else {
			then(record, request.Decode(record).MinLife())
		}
	})
}

func (*memcachedRecords) Answer(buffer *[]byte, op *stage.Op, record []byte) []byte {
	item, ok := memcache.ParseMetaItem(record)
	switch {
	case !ok || item.Found && item.Value == nil:
		return nil
	case op.Command.Shape != protocol.Meta:
		*buffer = item.AppendRetrieval((*buffer)[:0], op.Keys[0], op.Command.Is(protocol.ShowsTokens))
	case item.Leased: // only the owner can say whose lease it is
		return nil
	default:
		*buffer = item.AppendMeta((*buffer)[:0], op.Args)
	}
	return *buffer
}
