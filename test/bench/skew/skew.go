// Package skew holds what the benchmark and the tests of balance share: a skewed
// choice of keys, and the servers' own count of the commands they ran.
package skew

import (
	"bufio"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The shape of the workload.
const (
	Shards       = 16
	Keys         = 1_000_000
	ViralPercent = 20
	// Viral is the viral key's number. The others are numbered by popularity from 0.
	Viral = Keys

	exponent = 1.0001 // rand.Zipf needs more than 1
)

// Draw returns a seeded source of key numbers: Viral for viralPercent of the
// draws, and the rest by Zipf's law.
func Draw(seed uint64, viralPercent int) func() int {
	random := rand.New(rand.NewPCG(seed, 0))
	zipf := rand.NewZipf(random, exponent, 1, Keys-1)
	return func() int {
		if random.IntN(100) < viralPercent {
			return Viral
		}
		return int(zipf.Uint64())
	}
}

// Counts are commands by server.
type Counts []int

// Since returns the commands run after an earlier count.
func (c Counts) Since(earlier Counts) Counts {
	added := slices.Clone(c)
	for i := range added {
		added[i] -= earlier[i]
	}
	return added
}

// Total returns the commands of all servers.
func (c Counts) Total() (total int) {
	for _, n := range c {
		total += n
	}
	return total
}

// BusiestOverMean is 1 for an even load, and the number of servers at worst.
func (c Counts) BusiestOverMean() float64 {
	return float64(slices.Max(c)*len(c)) / float64(c.Total())
}

type statistics struct {
	request, lastLine string
	counters          []string
	less              string // starts a line with a count to leave out
}

var protocols = map[string]statistics{
	// This includes MULTI, EXEC and each command that a script calls, but not
	// the PING that ends each of the proxy's batches.
	"redis": {"INFO stats commandstats\r\nECHO end\r\n", "end", []string{"total_commands_processed"}, "cmdstat_ping:calls="},
	// Meta commands count under their classic kin.
	"memcached": {"stats\r\n", "END", []string{
		"cmd_get", "cmd_set", "cmd_touch", "cmd_flush", "delete_hits", "delete_misses",
		"incr_hits", "incr_misses", "decr_hits", "decr_misses",
	}, ""},
}

// Count asks each server how many commands it has run since it started.
func Count(protocol string, servers []string) (Counts, error) {
	counts := make(Counts, len(servers))
	for i, addr := range servers {
		var err error
		if counts[i], err = protocols[protocol].count(addr); err != nil {
			return nil, fmt.Errorf("statistics of %s: %w", addr, err)
		}
	}
	return counts, nil
}

func (s statistics) count(addr string) (total int, err error) {
	const patience = 30 * time.Second
	conn, err := net.DialTimeout("tcp", addr, patience)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := conn.Write([]byte(s.request)); err != nil {
		return 0, err
	}
	found := 0
	lines := bufio.NewScanner(conn)
	for lines.Scan() && lines.Text() != s.lastLine {
		if rest, ok := strings.CutPrefix(lines.Text(), s.less); ok && s.less != "" {
			digits, _, _ := strings.Cut(rest, ",")
			n, _ := strconv.Atoi(digits)
			total -= n
		}
		fields := strings.FieldsFunc(strings.TrimPrefix(lines.Text(), "STAT "), func(r rune) bool { return r == ' ' || r == ':' })
		if len(fields) != 2 || !slices.Contains(s.counters, fields[0]) {
			continue
		}
		n, err := strconv.Atoi(fields[1])
		if err != nil {
			return 0, err
		}
		total, found = total+n, found+1
	}
	if found != len(s.counters) {
		return 0, errors.Join(fmt.Errorf("found only %d of %v", found, s.counters), lines.Err())
	}
	return total, nil
}
