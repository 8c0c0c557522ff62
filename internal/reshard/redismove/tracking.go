package redismove

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
)

var errReplaced = errors.New("a database was flushed or swapped")

// Tracking reports every change to a key, its expiry and that of its fields, but
// not those to a stream's groups, last ID and settings (Redis 7.0 to 8.8, Valkey
// 9.1). So any stream command but these has the streams compared.
var reportedOrHarmless = []string{"xadd", "xdel", "xtrim", "xlen", "xrange", "xrevrange", "xread", "xinfo", "xpending"}

// watch has the server report every key that changes, in any database. That takes
// RESP3, since RESP2 needs a subscription, which a full Redis 8 refuses.
func (src *source) watch(ctx context.Context) (err error) {
	if src.tracking, err = bulk.Connect(ctx, src.place); err != nil {
		return err
	}
	ignore := func(resp.Value) error { return nil } // nothing is copied yet
	if err = src.exchange(ctx, "HELLO 3\r\nCLIENT TRACKING ON BCAST\r\n", ignore); err == nil {
		// A server limits what it keeps for a subscriber that has stopped reading.
		if err = src.exchange(ctx, "SUBSCRIBE __redis__:invalidate\r\nPING\r\n", ignore); isReply(err, "") {
			err = src.exchange(ctx, "", ignore)
		}
	}
	if err != nil {
		return src.blame(err)
	}
	src.streamCalls, src.swaps, err = src.inspect(ctx)
	return err
}

// readReports takes in the reports that the server had sent when it was asked. Redis
// sends those of a write before it next waits for input.
func (src *source) readReports(ctx context.Context) error {
	if err := src.siblings[0].exchange(ctx, "PING\r\n", src.note); err != nil {
		return src.blame(fmt.Errorf("following its changes: %w", err))
	}
	return nil
}

// exchange reads up to a reply that is a status or an error. note gets each report
// on the way: a list of keys, or a null for a flush.
func (src *source) exchange(ctx context.Context, request string, note func(report resp.Value) error) (err error) {
	broken := src.tracking.Subscribe(ctx, []byte(request), func(value resp.Value) (more bool) {
		if items := value.Items(); len(items) == 2 && items[0].Text() == "invalidate" {
			err = note(items[1])
		} else {
			err = value.Err()
		}
		return err == nil && value[0] != '+'
	})
	return cmp.Or(broken, err)
}

func (src *source) note(report resp.Value) error {
	if report.IsNull() {
		return errReplaced
	}
	keys := report.Words()
	for _, s := range src.siblings {
		for _, key := range keys {
			if !protocol.IsReserved(key) && s.leaves(key) != nil {
				s.markDirty(key)
			}
		}
		if err := s.checkLists(); err != nil {
			return err
		}
	}
	return nil
}

// inspect makes sure that the source is the process that it was.
func (src *source) inspect(ctx context.Context) (streamCalls, swaps string, err error) {
	asked := time.Now()
	replies, err := src.ask(ctx, cmd("INFO"), cmd("INFO", "commandstats"))
	if err != nil {
		return "", "", err
	}
	var lines []string
	calls := replies[1].Info()
	for field, counts := range calls {
		name, _, _ := strings.Cut(strings.TrimPrefix(field, "cmdstat_"), "|")
		if strings.HasPrefix(name, "x") && !slices.Contains(reportedOrHarmless, name) {
			lines = append(lines, field+counts)
		}
	}
	slices.Sort(lines)
	err = src.observe(replies[0].Info(), asked)
	for _, s := range src.siblings {
		s.process = src.process
	}
	return strings.Join(lines, ""), calls["cmdstat_swapdb"], src.blame(err)
}

// findUnreported looks for the changes that tracking does not report.
func (src *source) findUnreported(ctx context.Context) error {
	streamCalls, swaps, err := src.inspect(ctx)
	switch {
	case err != nil:
		return err
	case swaps != src.swaps:
		return src.blame(errReplaced)
	case streamCalls == src.streamCalls:
		return nil
	}
	src.streamCalls = streamCalls
	for _, s := range src.siblings {
		if err := s.compareStreams(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (src *source) compareStreams(ctx context.Context) error {
	for _, large := range src.large.keys {
		large.stale = large.stale || large.kind == kindStream
	}
	for batch := range slices.Chunk(src.streams.names(), maxBatch/4) {
		reply, err := src.do(ctx, "EVAL", fingerprintsScript, len(batch), batch)
		if err != nil {
			return err
		}
		prints := reply.Items()
		for i, key := range batch[:min(len(batch), len(prints))] {
			if now := prints[i].Text(); now == "" || now != src.streams.keys[string(key)] {
				src.markDirty(key)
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
