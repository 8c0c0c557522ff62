package bulk

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// A server has one crawler, which it also uses itself.
	busyPause    = 50 * time.Millisecond
	busyPatience = 30 * time.Second

	// visitSize is how many keys one visit gets.
	visitSize = 4 * batchSize
)

var errBusy = errors.New("its LRU crawler is busy")

// Scan passes batches of a memcached's keys to visit, in bounded memory: every key that
// is there throughout at least once, and no reserved one.
//
// The list goes through a temporary file. A crawler that waits for a slow reader
// holds a lock on some items, so reading it at the pace of a sweep would stall
// the server's clients, and the sweep's own requests.
func Scan(ctx context.Context, place routing.Place, visit func(keys [][]byte) error) error {
	spool, err := os.CreateTemp("", "cacheproxy-keys-")
	if err != nil {
		return fmt.Errorf("listing a memcached's keys needs a writable TMPDIR: %w", err)
	}
	defer spool.Close()
	if os.Remove(spool.Name()) != nil { // at once where possible, so that a crash leaves nothing
		defer os.Remove(spool.Name())
	}
	out := bufio.NewWriter(spool)
	err = List(ctx, place, func(key []byte, _ int) error {
		if !memcache.IsNameable(key) || protocol.IsReserved(key) {
			return nil
		}
		_, err := out.Write(append(base64.StdEncoding.AppendEncode(nil, key), '\n'))
		return err
	})
	if err != nil {
		return err
	}
	if err := out.Flush(); err != nil {
		return err
	}
	if _, err := spool.Seek(0, io.SeekStart); err != nil {
		return err
	}
	return replay(ctx, bufio.NewScanner(spool), visit)
}

// List tells hear, which must be quick, of each item's key and size.
func List(ctx context.Context, place routing.Place, hear func(key []byte, size int) error) error {
	for began := time.Now(); ; {
		if err := dump(ctx, place, hear); !errors.Is(err, errBusy) || time.Since(began) > busyPatience {
			return cmp.Or(ctx.Err(), err)
		}
		wakeup.Sleep(ctx, busyPause)
	}
}

// dump has a connection of its own, which the server hands to its crawler.
func dump(ctx context.Context, place routing.Place, hear func(key []byte, size int) error) error {
	s, err := Open(ctx, place)
	if err != nil {
		return err
	}
	defer s.Conn.Close()
	var stopped error
	lines := 0
	// Walking the LRUs instead would miss items that are used meanwhile.
	err = s.Conn.Lines(ctx, []byte("lru_crawler metadump hash\r\n"), func(line []byte) (more bool) {
		lines++
		switch key, size, ok := parseDumpLine(line); {
		case ok:
			stopped = hear(key, size)
		case lines == 1 && string(line) == "OK\r\n": // from memcached 1.6.43
		case string(line) == "END\r\n":
			return false
		case bytes.HasPrefix(line, []byte("BUSY")), bytes.HasPrefix(line, []byte("ERROR locked")):
			stopped = s.Blame(errBusy)
		default:
			stopped = s.Blame(fmt.Errorf("cannot list its keys with lru_crawler metadump: %w", unexpected(line)))
		}
		return stopped == nil
	})
	return cmp.Or(stopped, s.Blame(err))
}

// parseDumpLine reads "key=a%2Fb exp=-1 ... size=63".
func parseDumpLine(line []byte) (key []byte, size int, ok bool) {
	line, ok = bytes.CutPrefix(line, []byte("key="))
	escaped, line, _ := bytes.Cut(line, []byte(" "))
	name, err := url.PathUnescape(string(escaped))
	_, line, _ = bytes.Cut(line, []byte(" size="))
	digits, _, _ := bytes.Cut(bytes.TrimSpace(line), []byte(" "))
	size, sizeErr := strconv.Atoi(string(digits))
	return []byte(name), size, ok && err == nil && sizeErr == nil
}

func replay(ctx context.Context, spool *bufio.Scanner, visit func(keys [][]byte) error) error {
	for ctx.Err() == nil {
		var keys [][]byte
		for len(keys) < visitSize && spool.Scan() {
			key, err := base64.StdEncoding.AppendDecode(nil, spool.Bytes())
			if err != nil {
				return err
			}
			keys = append(keys, key)
		}
		if len(keys) == 0 || spool.Err() != nil {
			return spool.Err()
		}
		if err := visit(keys); err != nil {
			return err
		}
	}
	return ctx.Err()
}
