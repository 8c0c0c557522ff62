// Package mysql follows the binary log of MySQL or MariaDB.
//
// The position is a set of GTIDs. It is kept with the gaps in a table of the database
// (state.go), so it follows the data through a failover.
package mysql

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/go-mysql-org/go-mysql/client"
	driver "github.com/go-mysql-org/go-mysql/mysql"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
)

// A Source is a database to follow. It outlives its sessions.
type Source struct {
	Name   string // of the row that keeps the position; a plain lower-case word
	URL    func() (string, error)
	TLS    *credentials.ClientTLS
	Tables []*change.Table

	started bool           // a position has existed, whatever the database now says
	lost    string         // unless empty, why that is of no more use
	reached driver.GTIDSet // what the last session confirmed
}

type session struct {
	*Source
	login   login
	tls     *tls.Config
	flavor  string
	folded  bool  // names of tables and databases are the same in any letter case
	control *conn // holds the lock
	witness *conn // asks what is visible, so that no check delays a delete

	charsetOf map[uint64]string // by the id of a collation
	catalog   atomic.Pointer[catalog]
	progress  progress
	from      driver.GTIDSet // where Read starts
	head      driver.GTIDSet // where the log ended by then
	visible   place          // on MariaDB, how far the log is known to be visible
}

// Connect opens a session.
func (s *Source) Connect(ctx context.Context) (change.Session[Mark], error) {
	url, err := s.URL()
	if err != nil {
		return nil, err
	}
	session := &session{Source: s, flavor: driver.MySQLFlavor}
	if session.login, err = parseURL(url); err != nil {
		return nil, change.Problems{"the database's URL " + err.Error()}
	}
	if session.login.database == "" && len(s.Tables) == 0 {
		return nil, change.Problems{"the database's URL must name a database, in which to keep the position"}
	} else if session.login.database == "" {
		session.login.database = s.Tables[0].Schema
	}
	if s.TLS != nil {
		host, _, _ := net.SplitHostPort(session.login.address)
		if session.tls, err = s.TLS.Config(credentials.FromContext(ctx), host); err != nil {
			return nil, change.Problems{"tls: " + err.Error()}
		}
	}
	if session.control, err = session.dial(ctx); err != nil {
		return nil, err
	}
	if strings.Contains(session.control.client.GetServerVersion(), "MariaDB") {
		session.flavor = driver.MariaDBFlavor
	}
	// A frozen or vanished instance loses the lock by wait_timeout.
	_, err = session.control.query(ctx, `SET SESSION wait_timeout = 15, autocommit = 1, sql_mode = 'STRICT_ALL_TABLES', sql_quote_show_create = 1`)
	var folding string
	if err == nil {
		folding, err = session.control.value(ctx, "SELECT @@lower_case_table_names")
	}
	if err != nil {
		session.Close()
		return nil, err
	}
	session.folded = folding != "0"
	return session, nil
}

func (s *session) mariaDB() bool { return s.flavor == driver.MariaDBFlavor }

func (s *session) Lock(ctx context.Context) (bool, error) {
	digest := sha256.Sum256([]byte(s.stateTable() + s.Name)) // a lock's name has at most 64 characters
	held, err := s.control.value(ctx, fmt.Sprintf("SELECT GET_LOCK('cacheproxy_invalidator_%x', 0)", digest[:16]))
	return held == "1", err
}

func (s *session) Close() {
	for _, c := range []*conn{s.witness, s.control} {
		if c != nil && c.client.Quit() != nil {
			_ = c.client.Close()
		}
	}
}

// A tableName is spelled so that names which the server takes for one are equal.
type tableName struct{ schema, name string }

func (s *session) nameOf(schema, name string) tableName {
	if s.folded {
		return tableName{strings.ToLower(schema), strings.ToLower(name)}
	}
	return tableName{schema, name}
}

func (n tableName) quoted() string { return quote(n.schema) + "." + quote(n.name) }

func quote(name string) string { return "`" + strings.ReplaceAll(name, "`", "``") + "`" }

func literal(text string) string { return "'" + driver.Escape(text) + "'" }

// A conn runs one query at a time.
type conn struct {
	mu     sync.Mutex
	client *client.Conn
}

func (s *session) dial(ctx context.Context) (*conn, error) {
	dialer := net.Dialer{Timeout: change.Timeout}
	c, err := client.ConnectWithDialer(ctx, "", s.login.address, s.login.user, s.login.password, "", dialer.DialContext, func(c *client.Conn) error {
		c.ReadTimeout, c.WriteTimeout = change.Timeout, change.Timeout
		c.SetTLSConfig(s.tls)
		return c.SetCollation("utf8mb4_general_ci") // both flavors know it
	})
	if denied(err) {
		return nil, change.Problems{"the database refused the login: " + serverMessage(err)}
	} else if err != nil {
		return nil, err
	}
	return &conn{client: c}, nil
}

// query returns rows of text, with "" for NULL.
func (c *conn) query(ctx context.Context, sql string) ([][]string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.queryLocked(ctx, sql)
}

func (c *conn) queryLocked(ctx context.Context, sql string) (rows [][]string, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	result, err := c.client.Execute(sql)
	if err != nil {
		if errorCode(err) == 0 {
			_ = c.client.Conn.Conn.Close() // or a late reply would answer the next query
		}
		return nil, err
	}
	defer result.Close()
	if result.Resultset == nil {
		return nil, nil
	}
	for i := range result.RowNumber() {
		row := make([]string, result.ColumnNumber())
		for j := range row {
			text, err := result.GetString(i, j)
			if err != nil {
				return nil, err
			}
			row[j] = strings.Clone(text) // the result's memory is reused
		}
		rows = append(rows, row)
	}
	return rows, nil
}

// value returns the first column of the first row, or "".
func (c *conn) value(ctx context.Context, sql string) (string, error) {
	rows, err := c.query(ctx, sql)
	if err != nil || len(rows) == 0 {
		return "", err
	}
	return rows[0][0], nil
}

// pairs returns the rows of a SHOW VARIABLES or SHOW STATUS, by their names in lower case.
func (c *conn) pairs(ctx context.Context, sql string) (map[string]string, error) {
	rows, err := c.query(ctx, sql)
	values := map[string]string{}
	for _, row := range rows {
		values[strings.ToLower(row[0])] = row[1]
	}
	return values, err
}

func errorCode(err error) uint16 {
	if e, ok := errors.AsType[*driver.MyError](err); ok {
		return e.Code
	}
	return 0
}

func serverMessage(err error) string {
	if e, ok := errors.AsType[*driver.MyError](err); ok {
		return e.Message
	}
	return err.Error()
}

func denied(err error) bool {
	switch errorCode(err) {
	case driver.ER_ACCESS_DENIED_ERROR, driver.ER_DBACCESS_DENIED_ERROR, driver.ER_TABLEACCESS_DENIED_ERROR,
		driver.ER_SPECIFIC_ACCESS_DENIED_ERROR, driver.ER_ACCESS_DENIED_NO_PASSWORD_ERROR, driver.ER_HOST_NOT_PRIVILEGED:
		return true
	}
	return false
}

func missing(err error) bool {
	return errorCode(err) == driver.ER_NO_SUCH_TABLE || errorCode(err) == driver.ER_BAD_DB_ERROR
}
