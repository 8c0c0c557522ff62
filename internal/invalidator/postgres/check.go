package postgres

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

// A survey is what the catalog says of a configured table.
type survey struct {
	table  *change.Table
	oid    string   // empty if there is no such table
	name   string   // as SQL spells it
	leaves []string // the oids of the tables that hold its rows, sorted as text
	// publishable is false if publishing would fail, or make the table's updates fail.
	publishable bool
}

func (s *session) Check(ctx context.Context) (change.Findings, error) {
	findings, _, err := s.check(ctx)
	return findings, err
}

func (s *session) check(ctx context.Context) (findings change.Findings, surveys []survey, err error) {
	if err := s.checkSettings(ctx, &findings); err != nil {
		return findings, nil, err
	}
	for _, table := range s.Tables {
		one, err := s.checkTable(ctx, table, &findings.Partial)
		if err != nil {
			return findings, nil, err
		}
		surveys = append(surveys, one)
	}
	return findings, surveys, nil
}

func (s *session) checkSettings(ctx context.Context, findings *change.Findings) error {
	rows, err := s.control.query(ctx, `
		SELECT n, current_setting(n, true) FROM unnest('{server_version_num, wal_level, max_wal_senders,
			max_replication_slots, synchronous_standby_names, max_slot_wal_keep_size}'::text[]) n
		UNION ALL SELECT 'standby', pg_is_in_recovery()::text
		UNION ALL SELECT 'other slots', count(*)::text FROM pg_replication_slots WHERE slot_name <> $1
		UNION ALL SELECT 'foreign slot', 'true' FROM pg_replication_slots WHERE slot_name = $1
			AND (database = current_database() AND plugin = 'pgoutput') IS NOT TRUE
		UNION ALL SELECT 'cannot replicate', quote_ident(rolname) FROM pg_roles r WHERE rolname = current_user
			AND NOT rolsuper AND NOT rolreplication
			AND NOT EXISTS (SELECT FROM pg_roles g WHERE g.rolname = 'rds_replication' AND pg_has_role(r.oid, g.oid, 'MEMBER'))
		UNION ALL SELECT 'not the owner', quote_ident(current_user) FROM pg_publication WHERE pubname = $1 AND NOT pg_has_role(pubowner, 'USAGE')
		UNION ALL SELECT 'too wide', 'true' FROM pg_publication WHERE pubname = $1 AND puballtables`, s.Name)
	if err != nil {
		return err
	}
	facts := map[string]string{}
	for _, row := range rows {
		facts[row[0]] = row[1]
	}
	number := func(name string) int { n, _ := strconv.Atoi(facts[name]); return n }
	problems := &findings.Blocking
	if number("server_version_num") < 140000 {
		problems.Addf("the server is older than Postgres 14; upgrade it")
	}
	if facts["standby"] == "true" {
		problems.Addf("the server is a standby; give the primary's URL, and list this one under replicas")
	}
	if level := facts["wal_level"]; level != "logical" {
		problems.Addf("wal_level is %s; run: ALTER SYSTEM SET wal_level = logical, and restart the server", level)
	}
	if number("max_wal_senders") == 0 {
		problems.Addf("max_wal_senders is 0; run: ALTER SYSTEM SET max_wal_senders = 10, and restart the server")
	}
	if used := number("other slots"); used >= number("max_replication_slots") {
		problems.Addf("no replication slot is free; run: ALTER SYSTEM SET max_replication_slots = %d, and restart the server", used+4)
	}
	if facts["foreign slot"] != "" {
		problems.Addf("the slot %s belongs to another database or program; set another name in the config", s.Name)
	}
	if role := facts["cannot replicate"]; role != "" {
		problems.Addf("the role may not replicate; run: ALTER ROLE %s REPLICATION", role)
	}
	if role := facts["not the owner"]; role != "" {
		problems.Addf("the publication belongs to another role; run: ALTER PUBLICATION %s OWNER TO %s", quote(s.Name), role)
	}
	if facts["too wide"] != "" {
		problems.Addf("the publication %s is FOR ALL TABLES, so it is not the invalidator's own; set another name in the config", s.Name)
	}
	// A commit would wait for our confirmation, and that for the commit to be visible.
	if countsUs(facts["synchronous_standby_names"]) {
		problems.Addf("synchronous_standby_names would take the invalidator for a standby, and commits would wait for it; list the standbys by name, with no *")
	}
	if facts["max_slot_wal_keep_size"] == "-1" {
		findings.Advice.Addf("max_slot_wal_keep_size is unlimited, so a stopped invalidator can fill the server's disk; run, with a size that the disk can spare: ALTER SYSTEM SET max_slot_wal_keep_size = '20GB'; SELECT pg_reload_conf()")
	}
	return nil
}

func countsUs(standbyNames string) bool {
	names := strings.FieldsFunc(strings.ToLower(standbyNames), func(r rune) bool { return strings.ContainsRune("(), \t\n\"", r) })
	return slices.Contains(names, "*") || slices.Contains(names, applicationName)
}

// treeQuery lists a table, first, and its partitions. It takes no lock on them, as
// pg_partition_tree would. The last column has the replica identity's columns.
const treeQuery = `
	WITH RECURSIVE tree(oid, depth) AS (
		SELECT c.oid, 0 FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1 AND relname = $2
		UNION ALL SELECT inhrelid, depth + 1 FROM pg_inherits JOIN tree ON inhparent = tree.oid)
	SELECT c.oid, c.oid::regclass, relkind, relpersistence, relreplident,
		EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate),
		(SELECT string_agg(attname, E'\n') FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
			WHERE indrelid = c.oid AND indisvalid AND indimmediate
			AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
	FROM tree JOIN pg_class c USING (oid) ORDER BY depth, c.oid`

func (s *session) checkTable(ctx context.Context, table *change.Table, problems *change.Problems) (survey, error) {
	result := survey{table: table}
	tree, err := s.control.query(ctx, treeQuery, table.Schema, table.Name)
	if err != nil {
		return result, err
	} else if len(tree) == 0 {
		problems.Addf("there is no table %s; create it, or correct the config, where letter case counts", table)
		return result, nil
	}
	result.oid, result.name = tree[0][0], tree[0][1]
	switch kind, hasKey := tree[0][2], tree[0][5] == "t"; {
	case kind != "r" && kind != "p":
		problems.Addf("%s is not a table, so it has no changes in the log; name the tables that it reads", table)
		return result, nil
	case kind == "r" && len(tree) > 1:
		problems.Addf("%s has tables that inherit from it, whose changes would be missed; use declarative partitions", table)
		return result, nil
	case kind == "p" && !hasKey:
		problems.Addf("%s is partitioned and has no primary key, so publishing it would make updates of a new partition fail; run: ALTER TABLE %s ADD PRIMARY KEY (...)", table, result.name)
		return result, nil
	}
	result.publishable = true
	known, err := s.checkColumns(ctx, result, problems)
	for _, row := range tree {
		oid, name, kind, persistence, identity, identityColumns := row[0], row[1], row[2], row[3], row[4], row[6]
		if kind == "p" {
			continue
		}
		result.leaves = append(result.leaves, oid)
		unlogged := slices.DeleteFunc(slices.Clone(known), func(column string) bool {
			return slices.Contains(strings.Split(identityColumns, "\n"), column)
		})
		switch {
		case kind != "r":
			problems.Addf("the partition %s is a foreign table, whose changes are not in this log; detach it", name)
		case persistence != "p":
			result.publishable = result.publishable && oid != result.oid
			problems.Addf("%s is unlogged; run: ALTER TABLE %s SET LOGGED", name, name)
		case identity == "f":
		case identityColumns == "":
			result.publishable = false
			problems.Addf("%s has no primary key or other replica identity, so publishing it would make its updates fail; run: ALTER TABLE %s REPLICA IDENTITY FULL", name, name)
		case len(unlogged) > 0:
			problems.Addf("the log of %s lacks the old value of %s; run: ALTER TABLE %s REPLICA IDENTITY FULL", name, strings.Join(unlogged, " and "), name)
		}
	}
	slices.Sort(result.leaves)
	return result, err
}

// checkColumns returns those of the templates' columns that the log can carry.
func (s *session) checkColumns(ctx context.Context, of survey, problems *change.Problems) (known []string, err error) {
	rows, err := s.control.query(ctx, `SELECT attname, attgenerated <> '' FROM pg_attribute
		WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum`, of.oid)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, row := range rows {
		names = append(names, row[0])
	}
	for _, column := range of.table.Columns {
		switch at := slices.Index(names, column); {
		case at < 0:
			problems.Addf("%s has no column %s; it has %s", of.table, column, strings.Join(names, ", "))
		case rows[at][1] == "t":
			problems.Addf("the column %s of %s is generated, so it is not in the log; name the columns that it is made from", column, of.table)
		default:
			known = append(known, column)
		}
	}
	return known, nil
}
