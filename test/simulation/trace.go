package simulation

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A step is a line of the trace. It is only formatted if it is shown.
type step struct {
	at     time.Duration // on the history's clock
	format string
	args   []any
}

func (w *world) logf(format string, args ...any) {
	w.steps = append(w.steps, step{w.now, format, args})
}

// stepsBefore shows the last steps up to a time.
func (w *world) stepsBefore(end time.Duration, count int) string {
	n := len(w.steps)
	for n > 0 && w.steps[n-1].at > end {
		n--
	}
	var text strings.Builder
	for _, s := range w.steps[max(0, n-count):n] {
		fmt.Fprintln(&text, s.at, fmt.Sprintf(s.format, s.args...))
	}
	return text.String()
}

// brief shows a request or reply on one short line.
type brief string

func (b brief) String() string {
	lines := slices.DeleteFunc(strings.Split(string(b), "\r\n"), func(line string) bool {
		return line == "" || line != "$-1" && line != "*0" && (line[0] == '*' || line[0] == '$')
	})
	for i, line := range lines {
		if len(line) > 100 {
			lines[i] = line[:20] + "..."
		}
	}
	return strconv.Quote(strings.ReplaceAll(strings.Join(lines, " "), protocol.ReservedPrefix, "~"))
}
