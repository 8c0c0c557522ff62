package postgres

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pglogrepl"
	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

// Through the root, the TRUNCATE of one partition would not be sent.
const publicationOptions = "(publish = 'insert, update, delete, truncate', publish_via_partition_root = false)"

// streamParameters fix the text of values, whatever the server's defaults.
var streamParameters = map[string]string{
	"replication": "database", "wal_sender_timeout": "15s",
	"DateStyle": "ISO", "IntervalStyle": "postgres", "TimeZone": "UTC", "bytea_output": "hex",
}

func (s *session) Start(ctx context.Context) error {
	stream, err := dial(ctx, s.URL, streamParameters)
	if err != nil {
		return err
	}
	s.stream = stream.pg
	if s.witness, err = dial(ctx, s.URL, nil); err != nil {
		return err
	}
	if err := s.dialReplicas(ctx); err != nil {
		return err
	}
	_, surveys, err := s.check(ctx)
	if err != nil {
		return err
	}
	slot, err := s.control.value(ctx, "SELECT coalesce(wal_status, 'new') FROM pg_replication_slots WHERE slot_name = $1", s.Name)
	if err != nil {
		return err
	}
	published, err := s.control.value(ctx, "SELECT true FROM pg_publication WHERE pubname = $1", s.Name)
	if err != nil {
		return err
	}
	// A slot reads the catalog as it was, so it cannot use a publication younger than itself.
	usable := slot != "" && slot != "lost" && published != "" && !s.lost
	if slot != "" && !usable {
		s.started, s.lost = true, true
	}
	_, err = s.editState(ctx, func(st *state) error {
		if published == "" {
			if err := s.createPublication(ctx, surveys); err != nil {
				return err
			}
		}
		if !usable && (st.Started || s.started) {
			st.Gaps.AddAll(s.Tables, "the replication slot or its publication was lost")
		}
		st.Started = st.Started || usable
		return s.publish(ctx, st, surveys)
	})
	if err == nil && !usable {
		err = s.createSlot(ctx, slot != "")
	}
	if err != nil {
		return err
	}
	s.started, s.lost = true, false
	text, err := s.control.value(ctx, "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = $1", s.Name)
	if err != nil {
		return err
	}
	position, err := pglogrepl.ParseLSN(text)
	s.confirmed.Store(uint64(position))
	return err
}

func (s *session) createPublication(ctx context.Context, surveys []survey) error {
	var names []string
	for _, one := range surveys {
		if one.publishable {
			names = append(names, one.name)
		}
	}
	create := "CREATE PUBLICATION " + quote(s.Name)
	if len(names) > 0 {
		create += " FOR TABLE " + strings.Join(names, ", ")
	}
	user, err := s.control.queryLocked(ctx, "SELECT quote_ident(current_user)")
	if err != nil {
		return err
	}
	if _, err = s.control.queryLocked(ctx, create); errorCode(err) == insufficientPrivilege {
		return change.Problems{fmt.Sprintf("the role may not create the publication (%s); as a superuser, run: %s; ALTER PUBLICATION %s OWNER TO %s",
			serverMessage(err), create, quote(s.Name), user[0][0])}
	}
	return err
}

// createSlot waits for the transactions that are under way, however long they take.
func (s *session) createSlot(ctx context.Context, replace bool) error {
	if replace {
		if err := pglogrepl.DropReplicationSlot(ctx, s.stream, s.Name, pglogrepl.DropReplicationSlotOptions{}); err != nil {
			return err
		}
	}
	creating, created := context.WithCancel(ctx)
	group, creating := errgroup.WithContext(creating)
	group.Go(func() error { // keeps the lock from timing out
		for change.Sleep(creating, change.Timeout/10) == nil {
			if _, err := s.control.query(ctx, "SELECT"); err != nil {
				return err
			}
		}
		return nil
	})
	options := pglogrepl.CreateReplicationSlotOptions{Mode: pglogrepl.LogicalReplication, SnapshotAction: "NOEXPORT_SNAPSHOT"}
	_, err := pglogrepl.CreateReplicationSlot(creating, s.stream, s.Name, "pgoutput", options)
	created()
	if lockErr := group.Wait(); lockErr != nil {
		return lockErr
	} else if errorCode(err) == limitExceeded {
		return change.Problems{"no replication slot is free; raise max_replication_slots, and restart the server"}
	} else if err != nil {
		return err
	}
	_, err = s.editState(ctx, func(st *state) error { st.Started = true; return nil })
	return err
}

func (s *session) Review(ctx context.Context) (change.Findings, error) {
	findings, surveys, err := s.check(ctx)
	if err != nil || len(findings.Blocking) > 0 {
		return findings, err
	}
	_, err = s.editState(ctx, func(st *state) error { return s.publish(ctx, st, surveys) })
	if problems, ok := err.(change.Problems); ok { //nolint:errorlint // publish does not wrap
		findings.Partial, err = append(findings.Partial, problems...), nil
	} else if code := errorCode(err); code == lockNotAvailable || strings.HasPrefix(code, "42") {
		// A migration is under way. The next review sees its outcome.
		findings.Partial.Addf("the publication cannot be brought up to date: %s", serverMessage(err))
		err = nil
	}
	return findings, err
}

// publish makes the publication hold exactly the tables that can be published, and
// records a gap for each whose rows may have changed unseen. It runs in editState.
func (s *session) publish(ctx context.Context, st *state, surveys []survey) error {
	// to_jsonb, because Postgres 14 has neither row filters nor column lists.
	rows, err := s.control.queryLocked(ctx, `SELECT prrelid, prrelid::regclass,
			pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot,
			to_jsonb(r)->>'prqual' IS NULL AND to_jsonb(r)->>'prattrs' IS NULL
		FROM pg_publication p LEFT JOIN pg_publication_rel r ON prpubid = p.oid WHERE pubname = $1`, s.Name)
	if err != nil {
		return err
	} else if len(rows) == 0 {
		return fmt.Errorf("%w: the publication was dropped", change.ErrLost)
	}
	var edits []string
	complete, whole := rows[0][2] == "t", map[string]bool{}
	for _, row := range rows {
		oid, name, unfiltered := row[0], row[1], row[3] == "t"
		wanted := slices.ContainsFunc(surveys, func(one survey) bool { return one.publishable && one.oid == oid })
		if whole[oid] = wanted && unfiltered; !whole[oid] && oid != "" {
			edits = append(edits, "DROP TABLE ONLY "+name)
		}
	}
	if !complete {
		edits = append(edits, "SET "+publicationOptions)
	}
	tables := map[string]followed{}
	for _, one := range surveys {
		name := one.table.String()
		before, known := st.Tables[name]
		now := followed{}
		if one.publishable {
			if now = (followed{OID: one.oid, Leaves: one.leaves}); !whole[one.oid] {
				edits = append(edits, "ADD TABLE "+one.name)
			}
		}
		tables[name] = now
		if !known {
			continue
		}
		cause, err := s.difference(ctx, before, now, complete && whole[one.oid])
		if err != nil {
			return err
		} else if cause != "" {
			st.Gaps.Add(name, cause)
		}
	}
	st.Tables = tables
	for _, edit := range edits {
		sql := "ALTER PUBLICATION " + quote(s.Name) + " " + edit
		if _, err := s.control.queryLocked(ctx, sql); errorCode(err) == insufficientPrivilege {
			return change.Problems{fmt.Sprintf("the role may not change the publication (%s); as a superuser, run: %s", serverMessage(err), sql)}
		} else if err != nil {
			return err
		}
	}
	return nil
}

// difference says how a table's rows may have changed with no word in the log.
func (s *session) difference(ctx context.Context, before, now followed, published bool) (cause string, err error) {
	switch {
	case before.OID != now.OID:
		return "it was dropped, renamed or replaced, or could not be published", nil
	case now.OID == "":
		return "", nil
	case !published:
		return "the publication left out some of its changes", nil
	}
	for _, leaf := range before.Leaves {
		if _, found := slices.BinarySearch(now.Leaves, leaf); !found {
			return "a partition was dropped or detached", nil
		}
	}
	for _, leaf := range now.Leaves {
		if _, found := slices.BinarySearch(before.Leaves, leaf); found {
			continue
		}
		// A partition that was created as one got its row type in the same transaction.
		rows, err := s.control.queryLocked(ctx, `SELECT FROM pg_inherits i JOIN pg_type t ON typrelid = inhrelid
			WHERE inhrelid = $1 AND NOT i.xmin = t.xmin AND pg_relation_size($1::oid) > 0`, leaf)
		if err != nil || len(rows) > 0 {
			return "a partition was attached with its rows", err
		}
	}
	return "", nil
}
