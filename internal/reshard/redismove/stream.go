package redismove

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
)

// An entryID is the ID of an entry of a stream.
type entryID struct{ time, sequence uint64 }

func parseID(reply resp.Value) (id entryID) {
	time, sequence, _ := strings.Cut(reply.Text(), "-")
	id.time, _ = strconv.ParseUint(time, 10, 64)
	id.sequence, _ = strconv.ParseUint(sequence, 10, 64)
	return id
}

func (id entryID) String() string { return fmt.Sprintf("%d-%d", id.time, id.sequence) }

// after is the start of a range that leaves id out.
func (id entryID) after() string { return "(" + id.String() }

func (id entryID) compare(other entryID) int {
	return cmp.Or(cmp.Compare(id.time, other.time), cmp.Compare(id.sequence, other.sequence))
}

type entry struct {
	id     entryID
	fields [][]byte
}

// parseEntry gives the zero entry for a null.
func parseEntry(reply resp.Value) (e entry) {
	if parts := reply.Items(); len(parts) == 2 {
		e = entry{parseID(parts[0]), parts[1].Words()}
	}
	return e
}

// A stream is what one server says of a stream, but for its entries.
type stream struct {
	*server
	key    []byte
	head   map[string]resp.Value // as XINFO STREAM has it
	last   entryID               // the last that was given out
	groups map[string]*group
}

func readStream(ctx context.Context, s *server, key []byte) (*stream, error) {
	// Groups come first, so that they name no entry after the last.
	groups, err := readGroups(ctx, s, key)
	if err != nil {
		return nil, err
	}
	reply, err := s.do(ctx, "XINFO", "STREAM", key)
	head := reply.Fields()
	return &stream{s, key, head, parseID(head["last-generated-id"]), groups}, err
}

func (s *stream) entries(ctx context.Context, start string, end entryID, count int) (entries []entry, size int64, err error) {
	replies, err := s.do(ctx, "XRANGE", s.key, start, end, "COUNT", count)
	for _, reply := range replies.Items() {
		e := parseEntry(reply)
		entries, size = append(entries, e), size+sizeOf(e.fields)
	}
	return entries, size, err
}

// A mirror brings a copy of a large stream up to date. Entries never change, so
// that takes the new ones, the groups and the deletions, and not the whole stream.
type mirror struct {
	*Attempt
	from, copied *stream
	to           *destination
	// deleted are pending entries that were deleted. Each needs an entry on the
	// destination for a moment, since only then can it be claimed.
	deleted []entryID
}

// mirrorStream makes the stream name equal to the source's key, and creates it if
// it is partKey. It reports false if it has to be copied anew.
func (a *Attempt) mirrorStream(ctx context.Context, src *source, key, name []byte) (same bool, err error) {
	m := &mirror{Attempt: a, to: src.leaves(key)}
	if string(name) == partKey {
		create := []pool.Request{cmd("XGROUP", "CREATE", name, partKey, "$", "MKSTREAM"), cmd("XGROUP", "DESTROY", name, partKey)}
		if err := m.to.commit(ctx, write{commands: create}); err != nil {
			return false, err
		}
	}
	if m.from, err = readStream(ctx, &src.server, key); err != nil {
		return false, err
	}
	if m.copied, err = readStream(ctx, &m.to.server, name); err != nil {
		return false, err
	}
	if same, err = m.continues(ctx); !same {
		return false, err
	}
	for _, step := range []func(context.Context) error{m.addEntries, m.setLast, m.setGroups, m.dropEntries, m.setLast} {
		if err := step(ctx); err != nil {
			return false, err
		}
	}
	length, err := m.to.do(ctx, "XLEN", name)
	if err != nil || length.Int() == m.from.head["length"].Int() {
		return err == nil, err
	}
	// Entries that were deleted meanwhile explain it, and bring another round.
	err = src.readReports(ctx)
	return src.large.keys[string(key)].stale, err
}

// continues tells the stream that was copied from another that has taken its name.
func (m *mirror) continues(ctx context.Context) (bool, error) {
	if m.from.last.compare(m.copied.last) < 0 || m.from.head["entries-added"].Int() < m.copied.head["entries-added"].Int() {
		return false, nil
	}
	if first := parseEntry(m.from.head["first-entry"]); first.fields != nil && first.id.compare(m.copied.last) <= 0 {
		if found, _, err := m.copied.entries(ctx, first.id.String(), first.id, 1); len(found) == 0 || !reflect.DeepEqual(found[0], first) {
			return false, err
		}
	}
	last := parseEntry(m.copied.head["last-entry"])
	found, _, err := m.from.entries(ctx, last.id.String(), last.id, 1)
	return err == nil && (len(found) == 0 || reflect.DeepEqual(found[0], last)), err
}

func (m *mirror) commit(ctx context.Context, w write) error {
	w.extends = m.copied.key
	if err := m.to.commit(ctx, w); err != nil {
		return err
	}
	return m.keepUpWithAll(ctx)
}

func (m *mirror) commitAll(ctx context.Context, commands []pool.Request) error {
	for some := range slices.Chunk(commands, maxBatch) {
		if err := m.commit(ctx, write{commands: some}); err != nil {
			return err
		}
	}
	return nil
}

func (m *mirror) addEntries(ctx context.Context) error {
	pending := m.from.pendingAfter(m.copied.last)
	for at, g := m.copied.last, (pieceSize{firstPiece, m.sizes.batch}); at != m.from.last; {
		entries, size, err := m.from.entries(ctx, at.after(), m.from.last, g.count)
		if err != nil {
			return err
		}
		if at = m.from.last; len(entries) == g.count {
			at = entries[len(entries)-1].id
		}
		g.saw(size)
		for kept := entries; len(pending) > 0 && pending[0].compare(at) <= 0; pending = pending[1:] {
			if _, found := slices.BinarySearchFunc(kept, pending[0], func(e entry, id entryID) int { return e.id.compare(id) }); !found {
				m.deleted, entries = append(m.deleted, pending[0]), append(entries, entry{pending[0], [][]byte{{}, {}}})
			}
		}
		slices.SortFunc(entries, func(a, b entry) int { return a.id.compare(b.id) })
		for some := range slices.Chunk(entries, maxPiece) {
			w := write{size: size}
			for _, e := range some {
				w.add(cmd("XADD", m.copied.key, e.id, e.fields))
			}
			if err := m.commit(ctx, w); err != nil {
				return err
			}
		}
	}
	return nil
}

// setLast also carries over what only newer servers keep.
func (m *mirror) setLast(ctx context.Context) error {
	head, copied := m.from.head, m.copied.head
	setID := cmd("XSETID", m.copied.key, m.from.last)
	if added := head["entries-added"]; added != nil {
		setID = cmd("XSETID", m.copied.key, m.from.last, "ENTRIESADDED", added, "MAXDELETEDID", head["max-deleted-entry-id"])
	}
	w := write{commands: []pool.Request{setID}}
	duration, size := head["idmp-duration"].Int(), head["idmp-maxsize"].Int()
	if head["idmp-duration"] != nil && (duration != copied["idmp-duration"].Int() || size != copied["idmp-maxsize"].Int()) {
		w.add(cmd("XCFGSET", m.copied.key, "IDMP-DURATION", duration, "IDMP-MAXSIZE", size))
	}
	return m.commit(ctx, w)
}

// dropEntries looks for deleted entries from the oldest on, until the lengths agree.
func (m *mirror) dropEntries(ctx context.Context) error {
	commands := []pool.Request{cmd("XTRIM", m.copied.key, "MAXLEN", 0)}
	if first := parseEntry(m.from.head["first-entry"]); first.fields != nil {
		commands[0] = cmd("XTRIM", m.copied.key, "MINID", first.id)
	}
	for _, id := range m.deleted {
		commands = append(commands, cmd("XDEL", m.copied.key, id))
	}
	if err := m.commitAll(ctx, commands); err != nil {
		return err
	}
	length, err := m.to.do(ctx, "XLEN", m.copied.key)
	if err != nil {
		return err
	}
	surplus := length.Int() - m.from.head["length"].Int()
	for start, g := "-", (pieceSize{firstPiece, m.sizes.batch}); surplus > 0; {
		copied, size, err := m.copied.entries(ctx, start, m.from.last, g.count)
		if len(copied) == 0 {
			return err
		}
		end := copied[len(copied)-1].id
		kept, _, err := m.from.entries(ctx, start, end, len(copied))
		if err != nil {
			return err
		}
		var w write
		for _, e := range copied {
			if len(kept) > 0 && kept[0].id == e.id {
				kept = kept[1:]
			} else {
				w.add(cmd("XDEL", m.copied.key, e.id))
			}
		}
		if err := m.commit(ctx, w); err != nil || end == m.from.last {
			return err
		}
		start, surplus = end.after(), surplus-int64(len(w.commands))
		g.saw(size)
	}
	return nil
}
