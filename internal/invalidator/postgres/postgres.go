// Package postgres follows a Postgres database by logical replication.
//
// The slot keeps the position. All else that must outlive a process is in the comment
// on the publication (state.go), which, unlike a slot, survives a failover.
package postgres

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

// applicationName is how the server lists our connections.
const applicationName = "cacheproxy_invalidator"

// A Source is a database to follow. It outlives its sessions.
type Source struct {
	Name     string // of the slot and the publication; a plain lower-case word
	URL      func() (string, error)
	Replicas []func() (string, error)
	Tables   []*change.Table

	started bool // a slot has existed, whatever the database now says
	lost    bool // the slot is of no more use
}

// A Mark is a transaction, or with no xid only a position.
type Mark struct {
	xid uint32
	lsn pglogrepl.LSN // where its commit starts, or once it has ended, where that ends
}

type session struct {
	*Source
	control   *conn // holds the lock
	witness   *conn // asks what is visible, so that no check delays a delete
	replicas  []*conn
	stream    *pgconn.PgConn
	confirmed atomic.Uint64
	streaming atomic.Bool // stream takes status updates
}

// Connect opens a session.
func (s *Source) Connect(ctx context.Context) (change.Session[Mark], error) {
	// A frozen or vanished instance loses the lock by the idle timeout. Our own
	// commits must not wait for a standby, nor our locks hold up a migration for long.
	control, err := dial(ctx, s.URL, nil)
	if err != nil {
		return nil, err
	}
	_, err = control.query(ctx, `SELECT set_config(name, value, false) FROM pg_settings JOIN (VALUES
		('idle_session_timeout', '15s'), ('idle_in_transaction_session_timeout', '15s'),
		('synchronous_commit', 'local'), ('lock_timeout', '2s'), ('search_path', 'pg_catalog')) v(name, value) USING (name)`)
	if err != nil {
		control.close()
		return nil, err
	}
	return &session{Source: s, control: control}, nil
}

func (s *session) Lock(ctx context.Context) (bool, error) {
	held, err := s.control.value(ctx, "SELECT pg_try_advisory_lock(hashtext($1), 1)", applicationName+" "+s.Name)
	return held == "t", err
}

func (s *session) Close() {
	if s.stream != nil {
		_ = s.stream.Conn().Close()
	}
	for _, c := range append(s.replicas, s.witness, s.control) {
		if c != nil {
			c.close()
		}
	}
}

// A conn runs one query at a time.
type conn struct {
	mu sync.Mutex
	pg *pgconn.PgConn
}

func dial(ctx context.Context, url func() (string, error), parameters map[string]string) (*conn, error) {
	text, err := url()
	if err != nil {
		return nil, err
	}
	config, err := pgconn.ParseConfig(text)
	if err != nil { // which may quote the password
		return nil, change.Problems{"the database's URL is not like postgres://user:password@host:5432/database, or names a file that cannot be read; percent-encode a password's special characters"}
	}
	delete(config.RuntimeParams, "replication")
	config.RuntimeParams["application_name"], config.RuntimeParams["client_encoding"] = applicationName, "UTF8"
	config.RuntimeParams["default_transaction_isolation"] = "read committed"
	maps.Copy(config.RuntimeParams, parameters)
	ctx, cancel := context.WithTimeout(ctx, change.Timeout)
	defer cancel()
	pg, err := pgconn.ConnectConfig(ctx, config)
	switch code := errorCode(err); {
	case code == insufficientPrivilege && parameters["replication"] != "":
		return nil, change.Problems{fmt.Sprintf("the role may not replicate; run: ALTER ROLE %s REPLICATION", quote(config.User))}
	case strings.HasPrefix(code, "28"), code == "3D000", code == insufficientPrivilege:
		return nil, change.Problems{"the database refused the login: " + serverMessage(err)}
	case err != nil:
		return nil, err
	}
	return &conn{pg: pg}, nil
}

func (c *conn) close() {
	ctx, cancel := context.WithTimeout(context.Background(), change.Timeout)
	defer cancel()
	_ = c.pg.Close(ctx)
}

// query returns rows of text, with "" for NULL.
func (c *conn) query(ctx context.Context, sql string, args ...string) ([][]string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.queryLocked(ctx, sql, args...)
}

func (c *conn) queryLocked(ctx context.Context, sql string, args ...string) (rows [][]string, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// An interrupted query would close the connection, which is wanted for a last Save.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), change.Timeout)
	defer cancel()
	values := make([][]byte, len(args))
	for i, arg := range args {
		values[i] = []byte(arg)
	}
	reader := c.pg.ExecParams(ctx, sql, values, nil, nil, nil)
	for reader.NextRow() {
		var row []string
		for _, value := range reader.Values() {
			row = append(row, string(value))
		}
		rows = append(rows, row)
	}
	_, err = reader.Close()
	return rows, err
}

// value returns the first column of the first row, or "".
func (c *conn) value(ctx context.Context, sql string, args ...string) (string, error) {
	rows, err := c.query(ctx, sql, args...)
	if err != nil || len(rows) == 0 {
		return "", err
	}
	return rows[0][0], nil
}

// SQLSTATE codes.
const (
	insufficientPrivilege = "42501"
	undefinedObject       = "42704"
	undefinedFile         = "58P01"
	limitExceeded         = "53400"
	lockNotAvailable      = "55P03"
)

func errorCode(err error) string {
	if e, ok := errors.AsType[*pgconn.PgError](err); ok {
		return e.Code
	}
	return ""
}

func serverMessage(err error) string {
	if e, ok := errors.AsType[*pgconn.PgError](err); ok {
		return e.Message
	}
	return err.Error()
}

func quote(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }

func literal(text string) string {
	return "E'" + strings.NewReplacer(`\`, `\\`, `'`, `''`).Replace(text) + "'"
}
