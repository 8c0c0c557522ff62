package mysql

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	driver "github.com/go-mysql-org/go-mysql/mysql"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

const stateTableName = "cacheproxy_invalidator"

func (s *session) stateTable() string { return tableName{s.login.database, stateTableName}.quoted() }

func (s *session) ownRow() string { return " WHERE name = " + literal(s.Name) }

// A place is a position in this server's files.
type place struct {
	file   int // the number that ends its name
	offset int64
}

func placeAt(file string, offset int64) place {
	number, _ := strconv.Atoi(file[strings.LastIndexByte(file, '.')+1:])
	return place{number, offset}
}

func (p place) before(other place) bool {
	return p.file < other.file || p.file == other.file && p.offset < other.offset
}

// A Mark is a transaction, or with no gtid only a place.
type Mark struct {
	gtid driver.GTIDSet
	at   place // inside it, or once it has ended, at its end
	save bool  // some invalidator only saved its position
	// The XA transaction whose keys it holds back, or that it ends.
	prepares, resolves string
}

// progress is the confirmed position.
type progress struct {
	mu    sync.Mutex
	done  driver.GTIDSet
	at    place
	dirty bool
	// holds are the prepared XA transactions, oldest first. Their keys are only in
	// memory, so the saved position stays before them.
	holds []hold
}

type hold struct{ xid, before string }

func (s *session) Confirm(marks []Mark) error {
	p := &s.progress
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, mark := range marks {
		// Saving because of a save would never end. But the file that the position
		// needs may be purged once there is a newer one.
		p.dirty = p.dirty || mark.gtid != nil && !mark.save || mark.at.file != p.at.file
		if p.at = mark.at; mark.prepares != "" {
			p.holds = append(p.holds, hold{mark.prepares, p.done.String()})
		} else if mark.resolves != "" {
			p.holds = slices.DeleteFunc(p.holds, func(h hold) bool { return h.xid == mark.resolves })
		}
		if mark.gtid != nil {
			if err := p.done.Update(mark.gtid.String()); err != nil {
				return err
			}
		}
	}
	return nil
}

// take returns the position to save, or "" if that is not needed.
func (p *progress) take() (position string, at place) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.dirty && len(p.holds) > 0 {
		position = p.holds[0].before
	} else if p.dirty {
		position = p.done.String()
	}
	p.dirty = false
	return position, p.at
}

func (s *session) Save(ctx context.Context) (retained int64, err error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	position, at := s.progress.take()
	if position != "" {
		if _, err := s.control.query(context.WithoutCancel(ctx), "UPDATE "+s.stateTable()+" SET position = "+literal(position)+s.ownRow()); err != nil {
			return 0, err
		}
	}
	files, err := s.control.query(ctx, "SHOW BINARY LOGS")
	for _, row := range files {
		size, _ := strconv.ParseInt(row[1], 10, 64)
		if end := placeAt(row[0], size); end.file == at.file {
			retained += max(0, size-at.offset)
		} else if at.file != 0 && at.before(end) {
			retained += size
		}
	}
	return retained, err
}

func (s *session) Start(ctx context.Context) (err error) {
	if s.witness, err = s.dial(ctx); err != nil {
		return err
	}
	if err := s.loadCollations(ctx); err != nil {
		return err
	}
	position, err := s.loadPosition(ctx)
	switch {
	case denied(err):
		return change.Problems{fmt.Sprintf("the user may not keep the position; run: GRANT CREATE, SELECT, INSERT, UPDATE ON %s TO %s", s.stateTable(), s.account(ctx))}
	case missing(err):
		return change.Problems{fmt.Sprintf("there is no database %s to keep the position in; create it, or correct the URL", s.login.database)}
	case err != nil:
		return err
	}
	if s.lost != "" {
		s.reached = nil // that gap is recorded
	}
	s.started, s.lost = true, ""
	if s.from, err = driver.ParseGTIDSet(s.flavor, position); err != nil {
		s.lost = "the saved position was not one of this kind of server"
		return fmt.Errorf("%w: %s", change.ErrLost, s.lost)
	}
	head, err := s.endOfLog(ctx)
	if err == nil {
		s.head, err = driver.ParseGTIDSet(s.flavor, head)
	}
	// A failover takes the saved position back with the rows, but not what is cached of them.
	if err == nil && s.reached != nil && !s.head.Contain(s.reached) {
		_, err = s.Gaps(ctx, func(g change.Gaps) { g.AddAll(s.Tables, "the database has lost transactions, as in a failover") })
	}
	if err == nil {
		s.progress.done = s.from.Clone()
		s.reached = s.progress.done // which Confirm adds to
	}
	return err
}

func (s *session) endOfLog(ctx context.Context) (string, error) {
	if s.mariaDB() {
		return s.control.value(ctx, "SELECT @@global.gtid_binlog_pos")
	}
	set, err := s.control.value(ctx, "SELECT @@global.gtid_executed")
	return strings.ReplaceAll(set, "\n", ""), err
}

// loadPosition takes the end of the log if there is no position to go on from.
func (s *session) loadPosition(ctx context.Context) (string, error) {
	rows, err := s.control.query(ctx, "SELECT position FROM "+s.stateTable()+s.ownRow())
	if missing(err) {
		_, err = s.control.query(ctx, "CREATE TABLE IF NOT EXISTS "+s.stateTable()+
			" (name VARCHAR(63) PRIMARY KEY, position MEDIUMTEXT NOT NULL, gaps MEDIUMTEXT NOT NULL) ENGINE = InnoDB CHARACTER SET utf8mb4")
	}
	if err != nil {
		return "", err
	}
	if len(rows) > 0 && s.lost == "" {
		return rows[0][0], nil
	}
	gaps := change.Gaps{}
	if len(rows) > 0 {
		if _, err := s.Gaps(ctx, func(g change.Gaps) { g.AddAll(s.Tables, s.lost) }); err != nil {
			return "", err
		}
	} else if s.started {
		gaps.AddAll(s.Tables, "the saved position was deleted")
	}
	position, err := s.endOfLog(ctx)
	if err != nil {
		return "", err
	}
	text, err := json.Marshal(gaps)
	if err == nil {
		_, err = s.control.query(ctx, fmt.Sprintf("INSERT INTO %s VALUES (%s, %s, %s) ON DUPLICATE KEY UPDATE position = %[3]s",
			s.stateTable(), literal(s.Name), literal(position), literal(string(text))))
	}
	return position, err
}

func (s *session) Gaps(ctx context.Context, edit func(change.Gaps)) (gaps change.Gaps, err error) {
	c := s.control
	c.mu.Lock()
	defer c.mu.Unlock()
	if edit == nil {
		return s.readGaps(ctx, "")
	}
	if _, err := c.queryLocked(ctx, "BEGIN"); err != nil {
		return nil, err
	}
	defer func() {
		if err == nil {
			_, err = c.queryLocked(ctx, "COMMIT")
		}
		if err != nil {
			_, _ = c.queryLocked(context.WithoutCancel(ctx), "ROLLBACK") // fails only with the connection
		}
	}()
	if gaps, err = s.readGaps(ctx, " FOR UPDATE"); err != nil {
		return nil, err
	}
	edit(gaps)
	text, err := json.Marshal(gaps)
	if err == nil {
		_, err = c.queryLocked(ctx, "UPDATE "+s.stateTable()+" SET gaps = "+literal(string(text))+s.ownRow())
	}
	return gaps, err
}

// readGaps needs the control connection's mutex.
func (s *session) readGaps(ctx context.Context, locking string) (change.Gaps, error) {
	gaps := change.Gaps{}
	rows, err := s.control.queryLocked(ctx, "SELECT gaps FROM "+s.stateTable()+s.ownRow()+locking)
	switch {
	case err != nil && !missing(err):
		return nil, err
	case len(rows) == 0 && s.from != nil:
		return nil, fmt.Errorf("%w: its row in %s was deleted", change.ErrLost, s.stateTable())
	case len(rows) > 0 && (json.Unmarshal([]byte(rows[0][0]), &gaps) != nil || gaps == nil):
		return nil, change.Problems{fmt.Sprintf("the row %s of %s is not one that this release wrote; upgrade, or set another name in the config", s.Name, s.stateTable())}
	}
	return gaps, nil
}
