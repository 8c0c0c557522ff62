package store

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Stats is one form of a memcached's statistics, by name.
type Stats map[string]string

// ReadStats gives Found, with the general ones as its Value for ParseStats.
func ReadStats() Request {
	return Request{Wire: []byte("stats\r\n"), Shape: protocol.Statistics, decode: func(reply []byte) Reply {
		return Reply{Outcome: Found, Item: Item{Value: reply}}
	}}
}

// ParseStats reads a whole reply.
func ParseStats(reply []byte) Stats {
	s := Stats{}
	for line := range bytes.Lines(reply) {
		s.Add(line)
	}
	return s
}

// Add reports false for a line that is no statistic.
func (s Stats) Add(line []byte) bool {
	text, ok := bytes.CutPrefix(bytes.TrimSpace(line), []byte("STAT "))
	if name, value, _ := strings.Cut(string(text), " "); ok {
		s[name] = value
	}
	return ok
}

// Number is 0 for a statistic that this version lacks.
func (s Stats) Number(name string) int64 {
	n, _ := strconv.ParseInt(s[name], 10, 64)
	return n
}

// Time is what the server compares expiry dates with. It drifts from its host's.
func (s Stats) Time() (int64, error) {
	if now := s.Number("time"); now > 0 {
		return now, nil
	}
	return 0, errors.New("its stats do not give its time")
}

// Process tells one run of a server from the next. In a container only the start differs.
func (s Stats) Process() plan.Process {
	return plan.Process(crc32.ChecksumIEEE(fmt.Append(nil, s.Number("pid"), s.Number("time")-s.Number("uptime"))) | 1)
}
