package fence

import (
	"encoding/binary"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// A flush is a write to every key, and erases the records that it should doom. They
// cannot be listed, so a server's keys fall into cells, and a miss marks its cell as busy
// for the present period, which is one fence long. A flush reads those marks first, and
// leaves word of the busy cells right behind itself.
const cells = 256

// A host is one server's marks.
type host struct {
	server  stage.Server
	suffix  string // puts a name on this node of a Cluster
	flushed []byte // the name of a flush's word
	marked  [cells]instant
}

func (f *fence) host(index int) *host {
	if f.hosts != nil {
		return f.hosts[index]
	}
	suffixes := make([]string, len(f.pool.Servers))
	for slot := 0; f.pool.IsCluster() && slot < placement.SlotCount; slot++ {
		if at := f.pool.Place([]byte(tagOf(slot))); suffixes[at] == "" {
			suffixes[at] = tagOf(slot)
		}
	}
	for i, server := range f.servers[f.pool] {
		f.hosts = append(f.hosts, &host{server: server, suffix: suffixes[i], flushed: []byte(protocol.ReservedPrefix + "fence:flushed" + suffixes[i])})
	}
	return f.hosts[index]
}

// period returns the start of the one that has the instant.
func (f *fence) period(at instant) instant { return at - at%instant(f.length.Milliseconds()) }

func (h *host) mark(cell int, period instant) []byte {
	return fmt.Appendf(nil, "%sfence:busy:%d:%d%s", protocol.ReservedPrefix, cell, period, h.suffix)
}

// markBusy is not waited for, since the edit that follows takes the same connection.
func (r record) markBusy() {
	period := r.period(r.now())
	if r.host == nil || r.host.marked[r.cell] == period {
		return
	}
	r.host.marked[r.cell] = period
	r.dialect.AddNumber(r.host.mark(int(r.cell), period), 0, 2*r.length).Run(r.server, func(reply store.Reply) {
		if reply.Err != nil {
			r.host.marked[r.cell] = 0
		}
	})
}

// A flush's word is when its doubt ends, and a bit for each cell.
const wordSize = 8 + cells/8

func flushedUntil(word []byte, cell uint8) instant {
	if len(word) != wordSize || word[8+cell/8]&(1<<(cell%8)) == 0 {
		return 0
	}
	return instant(binary.BigEndian.Uint64(word))
}

// busy is what a flush found on one server.
type busy struct {
	*host
	word  [wordSize]byte
	marks [][]byte
}

// BeforeFlush implements stage.FlushWatcher. A mark that cannot be read counts as there.
func (f *fence) BeforeFlush(then func(after func(stage.Done))) {
	var found []*busy
	pending, present := 1, f.period(f.now())
	step := func() {
		if pending--; pending == 0 {
			then(func(done stage.Done) { f.afterFlush(found, done) })
		}
	}
	for i := range f.pool.Servers {
		if f.pool.Replication != nil && !f.layout.of(f.pool).service.States[i].Written() {
			continue
		}
		b := &busy{host: f.host(i)}
		found = append(found, b)
		for n := range 2 * cells {
			cell := n % cells
			mark := b.mark(cell, f.period(present-instant(n/cells)))
			pending++
			f.dialect.GetNumber(mark).Run(b.server, func(reply store.Reply) {
				if reply.Outcome != store.Absent {
					b.word[8+cell/8] |= 1 << (cell % 8)
					b.marks = append(b.marks, mark)
				}
				step()
			})
		}
	}
	step()
}

// afterFlush also puts the marks back, for the next flush.
func (f *fence) afterFlush(found []*busy, done stage.Done) {
	var result stage.Result
	pending, now := 1, f.now()
	step := func(reply store.Reply) {
		if err := failure(reply); err != nil {
			result = tookEffect(err)
		}
		if pending--; pending == 0 {
			done(result)
		}
	}
	for _, b := range found {
		if len(b.marks) == 0 {
			continue
		}
		binary.BigEndian.PutUint64(b.word[:], uint64(now.add(f.length)))
		pending += 1 + len(b.marks)
		f.dialect.PutIf(b.flushed, store.Item{}, b.word[:], f.length+f.slack).Run(b.server, step)
		for _, mark := range b.marks {
			f.dialect.AddNumber(mark, 0, 2*f.length).Run(b.server, step)
		}
	}
	step(store.Reply{})
}
