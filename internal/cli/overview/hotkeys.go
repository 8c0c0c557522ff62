package overview

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// HotKeys are a fleet's, busiest first, in the form of /v1/hotkeys.
type HotKeys []admin.HotKey

// CheckPool keeps a misspelt pool or prefix from passing for one with no hot keys.
func CheckPool(survey fleet.Survey, pool string) error {
	if survey.Plan == nil && !survey.Document.Exists() {
		return errors.New("there is no fleet under this prefix")
	}
	if pool == "" {
		return nil
	}
	if table := TableOf(survey); table != nil && table.Pool(pool) == nil {
		return fmt.Errorf("there is no pool %q; the nearest is %q", pool, yamlfile.Nearest(pool, table.Names()))
	}
	return nil
}

// HotKeysOf lists the hot keys of one pool, or of all if it is empty.
func HotKeysOf(survey fleet.Survey, pool string) HotKeys {
	return slices.DeleteFunc(admin.DescribeHotKeys(survey, TableOf(survey)), func(key admin.HotKey) bool { return pool != "" && key.Pool != pool })
}

func (keys HotKeys) String() string {
	if len(keys) == 0 {
		return "No key is hot.\n"
	}
	rows := [][]string{{"POOL", "REQ/S", "WRITES/S", "BYTES/S", "COPIES", "NOTE", "KEY"}}
	for _, key := range keys {
		name, notes := key.KeyBase64, []string{}
		if name == nil {
			name = []byte(key.Key)
		}
		if key.Database > 0 {
			notes = append(notes, fmt.Sprint("db", key.Database))
		}
		if key.Pinned {
			notes = append(notes, "pinned")
		}
		if key.WriteHot {
			notes = append(notes, "write-hot")
		}
		rows = append(rows, []string{
			key.Pool, whole(key.Rate), whole(key.WriteRate), humanize.IBytes(uint64(key.ByteRate)),
			strconv.Itoa(key.Copies), cmp.Or(strings.Join(notes, ","), "-"), terminal.Key(name),
		})
	}
	return terminal.Table(rows)
}

func whole(rate float64) string { return fmt.Sprintf("%.0f", rate) }

// A Watch shows hot keys again and again.
type Watch struct {
	Pool     string
	Interval time.Duration
	JSON     bool // one array a line
	// Out gets the keys, and Errors a line for each reading that failed.
	Out, Errors io.Writer
}

// Run goes on until ctx ends. It outlasts a loss of etcd.
func (w Watch) Run(ctx context.Context, operator *etcd.Operator) error {
	for ctx.Err() == nil {
		switch survey, err := operator.Survey(ctx); {
		case err == nil:
			if err := w.show(HotKeysOf(survey, w.Pool)); err != nil {
				return err
			}
		case ctx.Err() == nil:
			fmt.Fprintln(w.Errors, "cacheproxy:", terminal.Line(err.Error()))
		}
		wakeup.Sleep(ctx, w.Interval)
	}
	return nil
}

func (w Watch) show(keys HotKeys) error {
	if w.JSON {
		return terminal.JSON(w.Out, keys, "")
	}
	const clearScreen, otherRows = "\x1b[H\x1b[2J", 4
	heading := fmt.Sprintf("%s, hot keys: %d", time.Now().Format(time.TimeOnly), len(keys))
	if _, rows, isTerminal := terminal.Size(w.Out); isTerminal {
		heading = clearScreen + heading
		if rows > otherRows {
			keys = keys[:min(len(keys), rows-otherRows)]
		}
	}
	_, err := fmt.Fprintf(w.Out, "%s\n%s\n", heading, keys)
	return err
}
