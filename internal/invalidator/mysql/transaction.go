package mysql

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	driver "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

const (
	// maxHeld bounds the bytes of a transaction's keys that wait for its end. The log
	// has few transactions that roll back, so a larger one is passed on as it is read.
	maxHeld = 8 << 20
	// maxPreparedBytes and maxPrepared bound the XA transactions that wait for their outcome.
	maxPreparedBytes = 32 << 20
	maxPrepared      = 10000
	// keyCost is what a key takes beside its bytes.
	keyCost = 32
	// maxSavepoints bounds those that are remembered. Rolling back to another keeps its keys.
	maxSavepoints = 1024
)

// A transaction is the events from one GTID to its end.
type transaction struct {
	mark      Mark
	committed time.Time
	open      bool // it ends with a COMMIT or the like, and not with its first statement
	twoPhase  bool
	xid       string

	held       change.Batch[Mark] // dropped by a rollback
	sure       change.Batch[Mark] // not
	bytes      int
	savepoints map[string]int
}

// begin drops what is left of a transaction that a crash of the server cut short.
func (r *reader) begin(gtid driver.GTIDSet, at place, header *replication.EventHeader) {
	r.tx = transaction{mark: Mark{gtid: gtid, at: at}, committed: time.Unix(int64(header.Timestamp), 0)}
}

func (r *reader) comments(sql string) error {
	first := len(r.tx.held.Keys)
	r.tx.held.Keys = appendNamedKeys(r.tx.held.Keys, sql)
	return r.grown(r.tx.held.Keys[first:])
}

// grown keeps the transaction within bounds, after it got these keys.
func (r *reader) grown(keys [][]byte) error {
	tx := &r.tx
	if tx.bytes += change.Size(keys) + keyCost*len(keys); tx.bytes < maxHeld {
		return nil
	}
	tx.bytes, tx.savepoints = 0, nil
	if tx.twoPhase {
		r.forgetKeys(tx)
	} else if err := r.pass(&tx.held); err != nil {
		return err
	}
	return r.pass(&tx.sure)
}

// forgetKeys is for an XA transaction that there is no room for. Its keys cannot go early.
func (r *reader) forgetKeys(tx *transaction) {
	tx.held.Keys, tx.bytes = nil, 0
	tx.held.OpenGaps().AddAll(r.Tables, "an XA transaction had more keys than can wait for its commit")
}

// pass queues a batch in pieces, so that the queue's bound holds.
func (r *reader) pass(b *change.Batch[Mark]) error {
	const piece = 1024
	for ; len(b.Keys) > piece; b.Keys = b.Keys[piece:] {
		if err := r.queue.Put(r.ctx, &change.Batch[Mark]{Keys: b.Keys[:piece]}, r.tx.mark, r.tx.committed); err != nil {
			return err
		}
	}
	return r.queue.Put(r.ctx, b, r.tx.mark, r.tx.committed)
}

func (r *reader) commit(at place) error {
	if tx := &r.tx; len(tx.held.Keys) > 0 || len(tx.held.Gaps) > 0 || tx.held.Rows > 0 {
		tx.sure.Keys, tx.sure.Rows = append(tx.held.Keys, tx.sure.Keys...), tx.sure.Rows+tx.held.Rows
		if len(tx.held.Gaps) > 0 {
			maps.Copy(tx.sure.OpenGaps(), tx.held.Gaps)
		}
	}
	return r.end(at)
}

// end closes the transaction with only what is sure.
func (r *reader) end(at place) error {
	mark := r.tx.mark
	mark.at = at
	if err := r.prove(mark.gtid); err != nil {
		return err
	}
	if r.streaming != nil {
		r.streaming()
		r.streaming = nil
	}
	r.tx.sure.Ended = []Mark{mark}
	err := r.pass(&r.tx.sure)
	r.tx = transaction{}
	return err
}

func (r *reader) prepare(at place) error {
	tx := r.tx
	if len(tx.held.Keys) == 0 && len(tx.held.Gaps) == 0 {
		return r.end(at)
	}
	bytes := tx.bytes
	for _, other := range r.prepared {
		bytes += other.bytes
	}
	if len(r.prepared) >= maxPrepared {
		r.tx.sure.OpenGaps().AddAll(r.Tables, "too many XA transactions were prepared at once")
		return r.end(at)
	} else if bytes > maxPreparedBytes {
		r.forgetKeys(&tx)
	}
	r.prepared[tx.xid], r.tx.mark.prepares = &tx, tx.xid
	return r.end(at)
}

// xidText spells an XA transaction's id as the log does.
func xidText(global, branch, format string) string {
	return fmt.Sprintf("X'%x',X'%x',%s", global, branch, format)
}

// xa follows the statements of an XA transaction. An outcome for one that is not
// known is of no concern: it had no keys, or was done before the saved position.
func (r *reader) xa(s statement, sql string, at place) error {
	xid := sql[max(strings.Index(sql, "X'"), 0):]
	xid, _, _ = strings.Cut(xid, " ")
	if !s.starts("XA", "COMMIT") && !s.starts("XA", "ROLLBACK") {
		r.tx.open, r.tx.twoPhase, r.tx.xid = true, true, xid
		return nil
	}
	if prepared := r.prepared[xid]; prepared != nil {
		r.tx.held, r.tx.mark.resolves = prepared.held, xid
		delete(r.prepared, xid)
	}
	if s.starts("XA", "ROLLBACK") {
		return r.end(at)
	}
	return r.commit(at)
}

func (r *reader) query(sql, schema string, at place) error {
	tx, s := &r.tx, split(sql)
	savepoint := func() string { return strings.ToLower(s[len(s)-1].text) }
	switch {
	case s.starts("BEGIN"):
		tx.open = true
	case s.starts("COMMIT"):
		return r.commit(at)
	case s.starts("XA"):
		return r.xa(s, sql, at)
	case s.starts("SAVEPOINT"):
		if delete(tx.savepoints, savepoint()); tx.savepoints == nil {
			tx.savepoints = map[string]int{}
		}
		if len(tx.savepoints) < maxSavepoints {
			tx.savepoints[savepoint()] = len(tx.held.Keys)
		}
	case s.starts("ROLLBACK", "TO"):
		if kept, known := tx.savepoints[savepoint()]; known && kept <= len(tx.held.Keys) {
			tx.held.Keys = tx.held.Keys[:kept]
		}
	case s.starts("ROLLBACK"):
		return r.end(at)
	default:
		if err := r.statement(s, sql, schema); err != nil || tx.open {
			return err
		}
		return r.commit(at)
	}
	return nil
}

// statement is for one that the log has no rows of.
func (r *reader) statement(s statement, sql, schema string) error {
	known := *r.catalog.Load()
	if s.starts("DROP", "DATABASE") || s.starts("DROP", "SCHEMA") || s.starts("CREATE", "OR", "REPLACE", "DATABASE") {
		for name, e := range known {
			if e.table != nil && slices.ContainsFunc(s[2:], func(t token) bool { return r.nameOf(t.text, "").schema == name.schema }) {
				r.tx.sure.Gap(e.table, "DROP DATABASE")
			}
		}
	}
	if cause := s.unloggedRows(); cause != "" {
		for _, name := range s.names(schema) {
			if e := known[r.nameOf(name.schema, name.name)]; e != nil {
				if e.table != nil {
					r.tx.sure.Gap(e.table, cause)
				}
				for _, c := range e.cascades {
					if !s.starts("INSERT") || s.has("UPDATE") {
						r.tx.sure.Gap(c.to, cause+", in a table that it refers to")
					}
				}
			}
		}
	}
	// The next rows may already depend on a new foreign key.
	if !s.starts("TRUNCATE") && !r.tx.open && slices.ContainsFunc(s.names(schema), func(n tableName) bool { return known[r.nameOf(n.schema, n.name)] != nil }) {
		if err := r.loadCatalog(r.ctx, new(change.Problems)); err != nil {
			return err
		}
	}
	return r.comments(sql)
}
