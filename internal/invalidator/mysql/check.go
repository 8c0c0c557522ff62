package mysql

import (
	"context"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

func (s *session) Review(ctx context.Context) (change.Findings, error) { return s.Check(ctx) }

func (s *session) Check(ctx context.Context) (findings change.Findings, err error) {
	if err := s.checkSettings(ctx, &findings); err != nil {
		return findings, err
	}
	err = s.loadCatalog(ctx, &findings.Partial)
	return findings, err
}

func (s *session) checkSettings(ctx context.Context, findings *change.Findings) error {
	settings, err := s.control.pairs(ctx, `SHOW GLOBAL VARIABLES WHERE Variable_name IN ('log_bin', 'read_only', 'gtid_mode',
		'binlog_format', 'binlog_row_image', 'binlog_row_metadata', 'binlog_annotate_row_events', 'binlog_rows_query_log_events')`)
	if err != nil {
		return err
	}
	want := func(problems *change.Problems, name, value, or string) {
		if now := settings[name]; now != value {
			problems.Addf("%s is %s%s; run: SET GLOBAL %s = '%s', put that in the server's option file too, and have the application reconnect", name, now, or, name, value)
		}
	}
	if settings["binlog_row_metadata"] == "" {
		findings.Blocking.Addf("the server is older than MySQL 8.0 or MariaDB 10.5; upgrade it")
		return nil
	}
	if now := settings["read_only"]; now != "OFF" {
		findings.Blocking.Addf("the server is read_only, so the position cannot be saved; give the primary's URL")
	}
	if mode := settings["gtid_mode"]; !s.mariaDB() && mode != "ON" {
		findings.Blocking.Addf("gtid_mode is %s; start the server with gtid_mode = ON and enforce_gtid_consistency = ON", mode)
	}
	if settings["binlog_format"] != "" { // MySQL means to drop the setting, and keep only rows
		want(&findings.Partial, "binlog_format", "ROW", "")
	}
	want(&findings.Partial, "binlog_row_image", "FULL", "")
	want(&findings.Partial, "binlog_row_metadata", "FULL", "")
	comments, setting := &findings.Advice, "binlog_rows_query_log_events"
	if len(s.Tables) == 0 {
		comments = &findings.Partial
	}
	if s.mariaDB() {
		setting = "binlog_annotate_row_events"
	}
	want(comments, setting, "ON", ", so keys that comments name are not deleted")
	if settings["log_bin"] != "ON" {
		findings.Blocking.Addf("log_bin is OFF; start the server with log_bin set")
		return nil
	}
	return s.checkFilters(ctx, findings)
}

func (s *session) checkFilters(ctx context.Context, findings *change.Findings) error {
	status, err := s.control.query(ctx, "SHOW MASTER STATUS")
	if errorCode(err) != 0 && !denied(err) { // its name from MySQL 8.4
		status, err = s.control.query(ctx, "SHOW BINARY LOG STATUS")
	}
	if denied(err) {
		findings.Blocking.Addf("the user may not look at the log; run: GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO %s", s.account(ctx))
		return nil
	} else if err != nil || len(status) == 0 {
		return err
	}
	schemas := []string{s.login.database}
	for _, table := range s.Tables {
		if !slices.Contains(schemas, table.Schema) {
			schemas = append(schemas, table.Schema)
		}
	}
	for _, schema := range schemas {
		listed := func(list string) bool {
			return slices.ContainsFunc(strings.Split(list, ","), func(name string) bool { return s.nameOf(name, "") == s.nameOf(schema, "") })
		}
		if only, ignored := status[0][2], status[0][3]; only != "" && !listed(only) || only == "" && listed(ignored) {
			findings.Blocking.Addf("the database %s is left out of the log; change binlog_do_db or binlog_ignore_db, and restart the server", schema)
		}
	}
	return nil
}

// account names the user as GRANT wants it.
func (s *session) account(ctx context.Context) string {
	current, _ := s.control.value(ctx, "SELECT CURRENT_USER()") // it is only for a message
	if at := strings.LastIndexByte(current, '@'); at >= 0 {
		return literal(current[:at]) + "@" + literal(current[at+1:])
	}
	return literal(s.login.user)
}
