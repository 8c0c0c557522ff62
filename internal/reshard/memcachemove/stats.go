package memcachemove

import (
	"bytes"
	"errors"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
)

// maxStats is several times the lines in a server's longest list.
const maxStats = 1 << 14

// stats is a reply to one form of the command, by name.
type stats map[string]string

// add reports false for a line that is no statistic.
func (s stats) add(line []byte) bool {
	text, ok := bytes.CutPrefix(bytes.TrimSpace(line), []byte("STAT "))
	if name, value, _ := strings.Cut(string(text), " "); ok {
		s[name] = value
	}
	return ok
}

// number is 0 for a statistic that this version lacks.
func (s stats) number(name string) int64 {
	n, _ := strconv.ParseInt(s[name], 10, 64)
	return n
}

// time is what the server compares expiry dates with. It drifts from its host's.
func (s stats) time() (int64, error) {
	if now := s.number("time"); now > 0 {
		return now, nil
	}
	return 0, errors.New("its stats do not give its time")
}

func statsRequest(form string) []byte { return []byte(strings.TrimSpace("stats "+form) + "\r\n") }

func (c client) stats(form string) (stats, error) {
	c.send(statsRequest(form))
	s := stats{}
	for {
		line, err := c.line()
		switch {
		case err != nil:
			return nil, err
		case string(line) == "END\r\n":
			return s, nil
		case !s.add(line) || len(s) > maxStats:
			return nil, move.Blame(c.place, unexpected(line))
		}
	}
}
