package invalidator

import (
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
)

// A phase says what an instance does about the log.
type phase string

const (
	connecting phase = "connecting to the database"
	standingBy phase = "standing by: another instance follows the log"
	starting   phase = "starting; a new Postgres slot waits for the transactions that are under way"
	following  phase = "following the log"
)

// status is what the admin port and the log tell. It logs changes, so that a fault
// that lasts is one line.
type status struct {
	log            *zap.Logger
	rows, retained atomic.Int64

	mu       sync.Mutex
	phase    phase
	findings change.Findings
	// Why the last session ended, the proxy does not answer, or deletes fail.
	sourceFault, targetFault, deleteFault string

	gaps    change.Gaps
	version int // of gaps
	tables  map[string]*tableStatus

	waitingSince               time.Time // of the oldest change not yet done; zero if there is none
	deletes, failures, skipped int
	restarts                   int
	delay                      stats.Histogram
	skipWarning, clearNotice   rate.Sometimes
}

type tableStatus struct {
	gaps    int
	last    change.Gap
	triedAt time.Time
	outcome error
}

func newStatus(tables []*change.Table, log *zap.Logger) *status {
	s := &status{log: log, phase: connecting, waitingSince: time.Now(), tables: map[string]*tableStatus{}}
	s.skipWarning.Interval, s.clearNotice.Interval = time.Minute, time.Second
	for _, table := range tables {
		s.tables[table.String()] = &tableStatus{}
	}
	return s
}

func (s *status) lock() (unlock func()) {
	s.mu.Lock()
	return s.mu.Unlock
}

func (s *status) enter(p phase) {
	defer s.lock()()
	if p == s.phase {
		return
	}
	if s.phase = p; p == starting {
		return
	}
	s.log.Info(string(p))
	if s.sourceFault = ""; p == standingBy {
		s.waitingSince, s.gaps, s.findings.Partial = time.Time{}, nil, nil
		s.retained.Store(0)
	}
}

func (s *status) disconnected(err error) {
	defer s.lock()()
	if s.phase, s.restarts = connecting, s.restarts+1; s.waitingSince.IsZero() {
		s.waitingSince = time.Now()
	}
	s.fault(&s.sourceFault, err, "not following the log; trying again")
}

func (s *status) fault(last *string, err error, message string) {
	if err == nil {
		*last = ""
	} else if text := oneLine(err); text != *last {
		*last = text
		s.log.Error(message, zap.String("error", text))
	}
}

func (s *status) found(findings change.Findings) {
	defer s.lock()()
	for _, line := range findings.Partial {
		if !slices.Contains(s.findings.Partial, line) {
			s.log.Error("some changes give no keys", zap.String("problem", line))
		}
	}
	for _, line := range findings.Advice {
		if !slices.Contains(s.findings.Advice, line) {
			s.log.Warn(line)
		}
	}
	s.findings = findings
}

func (s *status) targetAnswered(err error) {
	defer s.lock()()
	s.fault(&s.targetFault, err, "the target cannot be used; trying again")
}

func (s *status) behind(since time.Time) {
	defer s.lock()()
	s.waitingSince = since
}

// caughtUp says that all that was taken is done. The first of that committed at oldest, unless that is zero.
func (s *status) caughtUp(oldest time.Time) {
	defer s.lock()()
	if s.waitingSince, s.deleteFault = (time.Time{}), ""; !oldest.IsZero() {
		s.delay.Observe(max(0, time.Since(oldest)))
	}
}

func (s *status) deleted(done, failed int, err error) {
	defer s.lock()()
	// Errors name ports and keys, so only the first of a run is news.
	if s.deletes, s.failures = s.deletes+done, s.failures+failed; err != nil && s.deleteFault == "" {
		s.fault(&s.deleteFault, err, "deletes fail; the position waits for them")
	}
}

func (s *status) skip(keys int) {
	if keys == 0 {
		return
	}
	defer s.lock()()
	s.skipped += keys
	s.skipWarning.Do(func() {
		s.log.Warn("passing over keys that are too long for the protocol, or reserved; if the application shortens such keys, it must name them itself")
	})
}

// tried notes the outcome of trying to close a gap.
func (s *status) tried(table *change.Table, gap change.Gap, err error) {
	defer s.lock()()
	t := s.tables[table.String()]
	fields := []zap.Field{zap.Stringer("table", table), zap.String("cause", gap.Cause)}
	if _, open := s.gaps[table.String()]; err == nil {
		s.clearNotice.Do(func() { s.log.Warn("invalidated all of a table's keys", fields...) })
	} else if !open || t.last.Cause != gap.Cause {
		s.log.Error("a table's keys may be stale; clear them, then run: cacheproxy invalidator acknowledge", append(fields, zap.String("error", oneLine(err)))...)
	}
	if !t.last.At.Equal(gap.At) {
		t.gaps++
	}
	t.last, t.triedAt, t.outcome = gap, time.Now(), err
}

// due reports whether it is worth trying to close a recorded gap.
func (s *status) due(table *change.Table, gap change.Gap) bool {
	defer s.lock()()
	t := s.tables[table.String()]
	return !t.last.At.Equal(gap.At) || !errors.Is(t.outcome, errNoNamespace) && time.Since(t.triedAt) > reviewEvery
}

func (s *status) gapsVersion() int {
	defer s.lock()()
	return s.version
}

// recorded takes the gaps that the database had, unless one was added since the version.
func (s *status) recorded(gaps change.Gaps, version int) {
	defer s.lock()()
	if version == s.version {
		s.setGaps(gaps)
	}
}

func (s *status) added(gaps change.Gaps) {
	defer s.lock()()
	s.version++
	s.setGaps(gaps)
}

func (s *status) setGaps(gaps change.Gaps) {
	for name, gap := range gaps {
		if _, known := s.gaps[name]; !known && s.tables[name] == nil {
			s.log.Error("keys may be stale; clear them, then run: cacheproxy invalidator acknowledge", zap.String("table", name), zap.String("cause", gap.Cause))
		}
	}
	s.gaps = gaps
}

// objections are the reasons for being unready. The caller holds the lock.
func (s *status) objections() (lines []string) {
	if s.phase != following {
		lines = append(lines, strings.TrimSuffix(string(s.phase)+": "+s.sourceFault, ": "))
	}
	if s.phase == standingBy {
		return lines
	}
	if s.targetFault != "" {
		lines = append(lines, "the target cannot be used: "+s.targetFault)
	} else if s.deleteFault != "" {
		lines = append(lines, "deletes fail; the log has the cause") // which may name a key
	}
	for _, gap := range describe(s.gaps) {
		lines = append(lines, "keys may be stale: "+gap)
	}
	return append(lines, s.findings.Partial...)
}
