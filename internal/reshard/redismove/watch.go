package redismove

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gomodule/redigo/redis"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

const (
	// maxListed bounds the memory of each list of a source's keys.
	maxListed     = 128 << 20
	entryOverhead = 96
)

var errReplaced = errors.New("a database was flushed or swapped")

// Tracking reports every change to a key, its expiry and that of its fields, but
// not those to a stream's groups, last ID and settings (Redis 7.0 to 8.8, Valkey
// 9.1). So any stream command but these has the streams compared.
var reportedOrHarmless = []string{"xadd", "xdel", "xtrim", "xlen", "xrange", "xrevrange", "xread", "xinfo", "xpending"}

// A keyList maps key names to what is known of them, in bounded memory.
type keyList[V any] struct {
	keys map[string]V
	size int
}

func (l *keyList[V]) put(key []byte, value V) {
	if l.keys == nil {
		l.keys = map[string]V{}
	}
	if _, listed := l.keys[string(key)]; !listed {
		l.size += len(key) + entryOverhead
	}
	l.keys[string(key)] = value
}

func (l *keyList[V]) remove(key []byte) {
	if _, listed := l.keys[string(key)]; listed {
		l.size -= len(key) + entryOverhead
		delete(l.keys, string(key))
	}
}

func (l *keyList[V]) names() (names [][]byte) {
	for _, key := range slices.Sorted(maps.Keys(l.keys)) {
		names = append(names, []byte(key))
	}
	return names
}

// A feed is a source, and what has yet to be copied from it.
type feed struct {
	server
	process
	node *diff.Node
	// leaves returns nil for a key that stays.
	leaves func(key []byte) *destination

	reports *reports
	dirty   keyList[struct{}]
	large   keyList[*largeKey]
	// streams has the fingerprints of those that were copied whole.
	streams keyList[string]
	// echoing has the digests of the copies whose writing will be reported (echo.go).
	echoing keyList[digest]
	// streamCalls and swaps are lines of the server's command statistics.
	streamCalls, swaps string
}

// watch has the server report every key that changes, in any database.
func (f *feed) watch(ctx context.Context) (err error) {
	if f.reports, err = askForReports(ctx, f.place); err != nil {
		return err
	}
	f.streamCalls, f.swaps, err = f.inspect(ctx)
	return err
}

// hear takes in the reports that the server had sent when it was asked. Redis
// sends those of a write before it next waits for input.
func (f *feed) hear(ctx context.Context) error {
	if err := f.reports.exchange(ctx, "PING\r\n", f.note); err != nil {
		return f.blame(fmt.Errorf("following its changes: %w", err))
	}
	return nil
}

func (f *feed) note(report any) error {
	if report == nil {
		return errReplaced
	}
	keys, _ := report.([]any)
	for _, item := range keys {
		if key, _ := item.([]byte); !protocol.IsReserved(key) && f.leaves(key) != nil {
			f.soil(key)
		}
	}
	return f.checkLists()
}

func (f *feed) soil(key []byte) {
	if large := f.large.keys[string(key)]; large != nil {
		large.stale = true
	} else {
		f.dirty.put(key, struct{}{})
	}
}

func (f *feed) checkLists() error {
	switch {
	case f.dirty.size > maxListed:
		return errors.New("its keys change faster than they can be copied")
	case f.streams.size+f.large.size > maxListed:
		return fmt.Errorf("%w: the names of its moving streams take over %d MiB; move fewer at a time", move.ErrImpossible, maxListed>>20)
	}
	return nil
}

// inspect makes sure that the source is the process that it was.
func (f *feed) inspect(ctx context.Context) (streamCalls, swaps string, err error) {
	asked := time.Now()
	replies, err := f.ask(ctx, cmd("INFO"), cmd("INFO", "commandstats"))
	if err != nil {
		return "", "", err
	}
	var lines []string
	calls := parseInfo(replies[1])
	for field, counts := range calls {
		name, _, _ := strings.Cut(strings.TrimPrefix(field, "cmdstat_"), "|")
		if strings.HasPrefix(name, "x") && !slices.Contains(reportedOrHarmless, name) {
			lines = append(lines, field+counts)
		}
	}
	slices.Sort(lines)
	return strings.Join(lines, ""), calls["cmdstat_swapdb"], f.blame(f.observe(replies[0], asked))
}

// findUnreported looks for the changes that tracking does not report.
func (f *feed) findUnreported(ctx context.Context) error {
	streamCalls, swaps, err := f.inspect(ctx)
	switch {
	case err != nil:
		return err
	case swaps != f.swaps:
		return f.blame(errReplaced)
	case streamCalls == f.streamCalls:
		return nil
	}
	f.streamCalls = streamCalls
	for _, large := range f.large.keys {
		large.stale = large.stale || large.kind == kindStream
	}
	for batch := range slices.Chunk(f.streams.names(), maxBatch/4) {
		prints, err := redis.Strings(f.do(ctx, "EVAL", redis.Args{fingerprintsScript, len(batch)}.AddFlat(batch)...))
		if err != nil {
			return err
		}
		for i, key := range batch[:min(len(batch), len(prints))] {
			if prints[i] == "" || prints[i] != f.streams.keys[string(key)] {
				f.soil(key)
			}
		}
	}
	return nil
}

// fingerprintFunction digests all of a stream but its entries and the times at
// which consumers were last seen. It gives up where a DUMP would be quicker.
const fingerprintFunction = `local function blank(fields, name)
  for i = 1, #fields, 2 do
    if fields[i] == name then
      local value = fields[i + 1]
      fields[i + 1] = 0
      return value
    end
  end
end
local function fingerprint(key)
  if redis.call('TYPE', key).ok ~= 'stream' then return '' end
  local most = 1
  for _, group in ipairs(redis.call('XINFO', 'GROUPS', key)) do most = math.max(most, blank(group, 'pending')) end
  if most > 500 then return '' end
  local stream = redis.call('XINFO', 'STREAM', key, 'FULL', 'COUNT', most)
  blank(stream, 'entries')
  local parts = {}
  for _, group in ipairs(blank(stream, 'groups')) do
    for _, consumer in ipairs(blank(group, 'consumers')) do
      blank(consumer, 'seen-time')
      parts[#parts + 1] = consumer
    end
    parts[#parts + 1] = group
  end
  return redis.sha1hex(cmsgpack.pack(stream, parts))
end
`

const fingerprintsScript = fingerprintFunction + `local prints = {}
for i, key in ipairs(KEYS) do prints[i] = fingerprint(key) end
return prints`

// dumpStreamScript takes both at one moment, or a change that is undone would go unseen.
const dumpStreamScript = fingerprintFunction + `return {fingerprint(KEYS[1]), redis.call('DUMP', KEYS[1])}`

func (f *feed) close() {
	if f.Close(); f.reports != nil {
		_ = f.reports.Close()
	}
}
