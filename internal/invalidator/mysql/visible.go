package mysql

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

// AwaitVisible is needed because a transaction is in the log before the engine commits
// it, by as long as a semi-synchronous replica takes to answer. A reader that missed
// in between would put the old row back.
func (s *session) AwaitVisible(ctx context.Context, marks []Mark) error {
	marks = slices.DeleteFunc(slices.Clone(marks), func(m Mark) bool { return m.gtid == nil })
	switch {
	case len(marks) == 0:
		return nil
	case !s.mariaDB():
		return s.awaitExecuted(ctx, marks)
	}
	if err := s.awaitCommitted(ctx, marks[len(marks)-1].at); err != nil {
		return err
	}
	return s.awaitResolved(ctx, marks)
}

// awaitExecuted relies on MySQL adding to gtid_executed after the engine's commit.
func (s *session) awaitExecuted(ctx context.Context, marks []Mark) error {
	gtids := make([]string, len(marks))
	for i, mark := range marks {
		gtids[i] = mark.gtid.String()
	}
	query := "SELECT WAIT_FOR_EXECUTED_GTID_SET(" + literal(strings.Join(gtids, ",")) + ", 1)"
	return change.Poll(ctx, func() (bool, error) {
		timedOut, err := s.witness.value(ctx, query)
		return timedOut == "0", err
	})
}

// awaitCommitted goes by the place of a snapshot that began now. MariaDB moves that
// as the engine commits, and its GTID position earlier.
func (s *session) awaitCommitted(ctx context.Context, at place) error {
	return change.Poll(ctx, func() (bool, error) {
		if !s.visible.before(at) {
			return true, nil
		}
		now, _, err := s.snapshot(ctx)
		if err == nil && s.visible.file != now.file && at.file < now.file {
			// The commit that fills a file opens the next, and so moves the place, before
			// it waits for a replica. Any further move comes after its end.
			if err := change.Sleep(ctx, 100*time.Millisecond); err != nil {
				return false, err
			}
			later, waiting, err := s.snapshot(ctx)
			if err != nil || later == now && waiting {
				return false, err
			}
		}
		s.visible = now
		return !now.before(at), err
	})
}

func (s *session) snapshot(ctx context.Context) (at place, waiting bool, err error) {
	status, err := s.witness.pairs(ctx, `SHOW STATUS WHERE Variable_name IN
		('binlog_snapshot_file', 'binlog_snapshot_position', 'rpl_semi_sync_master_wait_sessions')`)
	offset, _ := strconv.ParseInt(status["binlog_snapshot_position"], 10, 64)
	sessions, _ := strconv.Atoi(status["rpl_semi_sync_master_wait_sessions"])
	return placeAt(status["binlog_snapshot_file"], offset), sessions > 0, err
}

// awaitResolved is for XA COMMIT, which MariaDB's engine does after the place has moved.
func (s *session) awaitResolved(ctx context.Context, marks []Mark) error {
	marks = slices.DeleteFunc(marks, func(m Mark) bool { return m.resolves == "" })
	return change.Poll(ctx, func() (bool, error) {
		if len(marks) == 0 {
			return true, nil
		}
		rows, err := s.witness.query(ctx, "XA RECOVER")
		prepared := map[string]bool{}
		for _, row := range rows { // format, the lengths of the two parts, and both together
			if length, _ := strconv.Atoi(row[1]); length <= len(row[3]) {
				prepared[xidText(row[3][:length], row[3][length:], row[0])] = true
			}
		}
		marks = slices.DeleteFunc(marks, func(m Mark) bool { return !prepared[m.resolves] })
		return len(marks) == 0, err
	})
}
