package store

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// bed is a blocking connection to a real server.
type bed struct {
	*testing.T
	Dialect
	conn *pool.Conn
}

func newBed(t *testing.T, name protocol.Name) bed {
	start := testbed.Redis
	if name == protocol.Memcached {
		start = testbed.Memcached
	}
	conn, err := new(pool.Client).Dial(t.Context(), pool.TargetAt(routing.Place{Pool: &routing.Pool{Protocol: name, Servers: []routing.Server{{Address: start(t).Addr}}}}))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	return bed{t, For(name), conn}
}

func eachProtocol(t *testing.T, test func(b bed)) {
	t.Parallel()
	for _, name := range []protocol.Name{protocol.Redis, protocol.Memcached} {
		t.Run(string(name), func(t *testing.T) { test(newBed(t, name)) })
	}
}

func (b bed) want(request Request, outcome Outcome) Reply {
	b.Helper()
	reply, err := request.Do(b.Context(), b.conn)
	if reply.Outcome != outcome {
		b.Fatalf("%.80q gave outcome %d, want %d; error: %v", request.Wire, reply.Outcome, outcome, err)
	}
	return reply
}

func (b bed) flush(batch *Batch) {
	b.Helper()
	if err := batch.Flush(); err != nil {
		b.Fatal(err)
	}
}

var key = []byte("k")

func TestPurgeDeletesItsKeysAndFlushTheRest(t *testing.T) {
	eachProtocol(t, func(b bed) {
		for _, name := range []string{"a", "b", "k"} {
			b.want(b.AddNumber([]byte(name), 1, time.Hour), Stored)
		}
		for _, request := range b.Purge([]string{"a", "never\r\nset", "b"}) {
			b.want(request, Deleted)
		}
		b.want(b.Get([]byte("a")), Absent)
		b.want(b.Get([]byte("b")), Absent)
		b.want(b.Get(key), Found)
		b.want(b.Flush(), Deleted)
		b.want(b.Get(key), Absent)
	})
}

func TestPutIfNeedsTheItemThatGetGave(t *testing.T) {
	eachProtocol(t, func(b bed) {
		none := b.want(b.Get(key), Absent).Item
		b.want(b.PutIf(key, none, []byte("1"), Forever), Stored)
		b.want(b.PutIf(key, none, []byte("2"), Forever), Conflict)
		if life := b.want(b.TTL(key), Found).MinLife(); life != Forever {
			b.Errorf("an item with no expiry has %v to live", life)
		}
		first := b.want(b.Get(key), Found).Item
		b.want(b.PutIf(key, first, []byte("END\r\n"), time.Hour), Stored)
		b.want(b.PutIf(key, first, []byte("3"), time.Hour), Conflict)
		if got := b.want(b.Get(key), Found).Value; string(got) != "END\r\n" {
			b.Errorf("got %q", got)
		}
		if ttl := b.want(b.TTL(key), Found); ttl.MinLife() <= 0 || ttl.MinLife() >= time.Hour || ttl.MaxLife() <= ttl.MinLife() {
			b.Errorf("an item stored for an hour has from %v to %v", ttl.MinLife(), ttl.MaxLife())
		}
		b.want(b.Delete(key), Deleted)
		b.want(b.TTL(key), Absent)
	})
}

func TestTheFirstNumberStays(t *testing.T) {
	eachProtocol(t, func(b bed) {
		b.want(b.GetNumber(key), Absent)
		b.want(b.AddNumber(key, 1<<32-1, time.Hour), Stored)
		b.want(b.AddNumber(key, 2, time.Hour), Conflict)
		if got := b.want(b.GetNumber(key), Found).Flags; got != 1<<32-1 {
			b.Errorf("got %d", got)
		}
	})
}

func TestAFillThatAWriteOvertookStoresNothing(t *testing.T) {
	eachProtocol(t, func(b bed) {
		records, slot, batch := b.Records(time.Hour), Slot{key, []byte("get")}, NewBatch(b.Context(), b.conn)
		outcomes := map[string]Outcome{}
		// start takes a fill as far as its read, and returns the rest.
		start := func(value string) (finish func()) {
			var put func(Reply)
			fill := Fill{
				Target: batch, Layout: records, Slot: slot, Over: Claimed,
				Read: func(p func(Reply)) { put = p },
				Done: func(reply Reply) { outcomes[value] = reply.Outcome },
			}
			fill.Start()
			b.flush(batch)
			return func() {
				put(Reply{Outcome: Found, Item: Item{Value: []byte(value)}})
				b.flush(batch)
			}
		}
		finishOld := start("old")
		start("rival")
		b.want(b.Delete(key), Deleted)
		finishNew := start("new")
		finishOld()
		finishNew()
		if outcomes["old"] != Conflict || outcomes["rival"] != Pending || outcomes["new"] != Stored {
			b.Errorf("outcomes: %v", outcomes)
		}
		if got := b.want(records.LookUp(slot), Found).Value; string(got) != "new" {
			b.Errorf("the slot has %q", got)
		}
	})
}

func TestABatchHoldsFewLargeValues(t *testing.T) {
	eachProtocol(t, func(b bed) {
		const count = 20
		value, batch, stored := bytes.Repeat([]byte("v"), 500_000), NewBatch(b.Context(), b.conn), 0
		for i := range count {
			b.PutIf(fmt.Append(nil, i), Item{}, value, Forever).Run(batch, func(reply Reply) {
				if reply.Outcome == Stored {
					stored++
				}
			})
			if held := (i + 1 - stored) * len(value); held > maxBatchBytes+len(value) {
				b.Fatalf("it holds %d bytes", held)
			}
		}
		if b.flush(batch); stored != count {
			b.Errorf("%d of %d were stored", stored, count)
		}
	})
}
