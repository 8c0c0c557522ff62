// Package database runs throwaway Postgres, MariaDB and MySQL servers on loopback,
// for the invalidator's tests and benchmark.
package database

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/go-mysql-org/go-mysql/client"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

// The kinds of server.
const (
	Postgres = "postgres"
	MariaDB  = "mariadb"
	MySQL    = "mysql"
)

// A Server is set up as the invalidator needs it. Its superuser is root, with no password.
type Server struct {
	*localserver.Server
	Kind string

	dir  string
	port *localserver.Port
}

// Start makes a new database and runs it.
func Start(kind string) (*Server, error) { return start(kind, nil) }

// StartStandby runs a streaming copy of a Postgres server.
func (s *Server) StartStandby() (*Server, error) { return start(Postgres, s) }

func start(kind string, primary *Server) (s *Server, err error) {
	s = &Server{Kind: kind}
	if s.port, err = localserver.ReservePort(); err != nil {
		return nil, err
	}
	if s.dir, err = os.MkdirTemp("", "cacheproxy-"+kind+"-"); err != nil {
		return nil, err
	}
	var setUp, run []string
	if kind == Postgres {
		setUp, run, err = s.postgres(primary)
	} else {
		setUp, run = s.mysql()
	}
	if err == nil {
		command := exec.Command(setUp[0], setUp[1:]...)
		command.Dir = s.dir
		if output, failure := command.CombinedOutput(); failure != nil {
			err = fmt.Errorf("%v: %w (make test installs it)\n%s", setUp, failure, output)
		}
	}
	if err == nil {
		s.Server, err = localserver.Start(localserver.Spec{Program: run[0], Args: run[1:], Addr: s.port.Addr, Ready: s.answers})
	}
	if err != nil {
		_ = os.RemoveAll(s.dir)
		return nil, err
	}
	return s, nil
}

func (s *Server) postgres(primary *Server) (setUp, run []string, err error) {
	// Debian keeps the programs off the PATH.
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/postgres")
	if path, err := exec.LookPath("postgres"); err == nil {
		path, _ = filepath.EvalSymlinks(path)
		found = append(found, path)
	}
	if len(found) == 0 {
		return nil, nil, errors.New("postgres is not installed; run: scripts/install.sh postgres")
	}
	bin := filepath.Dir(found[len(found)-1]) + "/"
	var as []string
	if os.Geteuid() == 0 { // which Postgres refuses
		const nobody = 65534
		as = []string{"setpriv", fmt.Sprint("--reuid=", nobody), fmt.Sprint("--regid=", nobody), "--clear-groups", "--pdeathsig=keep"}
		err = os.Chown(s.dir, nobody, nobody)
	}
	data := s.dir + "/data"
	setUp = []string{bin + "initdb", "-D", data, "-U", "root", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"}
	if primary != nil {
		setUp = []string{bin + "pg_basebackup", "-D", data, "-d", primary.URL("root", "postgres"), "-R", "-c", "fast", "--no-sync"}
	}
	host, port, _ := net.SplitHostPort(s.port.Addr)
	run = []string{bin + "postgres", "-D", data, "-h", host, "-p", port, "-k", "", "-F", "--dynamic_shared_memory_type=mmap",
		"--wal_level=logical", "--max_replication_slots=32", "--max_wal_senders=32", "--max_prepared_transactions=4"}
	return slices.Concat(as, setUp), slices.Concat(as, run), err
}

func (s *Server) mysql() (setUp, run []string) {
	host, port, _ := net.SplitHostPort(s.port.Addr)
	common := []string{"--no-defaults", "--datadir=" + s.dir + "/data", "--innodb-flush-log-at-trx-commit=2"}
	if os.Geteuid() == 0 {
		common = append(common, "--user=root")
	}
	own := []string{"--bind-address=" + host, "--port=" + port, "--socket=" + s.dir + "/socket", "--server-id=1",
		"--log-bin=log", "--binlog-format=ROW", "--binlog-row-metadata=FULL", "--sync-binlog=0", "--character-set-server=utf8mb4"}
	if s.Kind == MySQL {
		return slices.Concat([]string{"mysqld"}, common, []string{"--initialize-insecure"}),
			slices.Concat([]string{"mysqld"}, common, own, []string{"--mysqlx=OFF", "--gtid-mode=ON", "--enforce-gtid-consistency=ON",
				"--binlog-rows-query-log-events=ON", "--plugin-load-add=semisync_source.so"})
	}
	server := "/usr/sbin/mariadbd"
	if path, err := exec.LookPath("mariadbd"); err == nil {
		server = path
	}
	common = append(common, "--innodb-log-file-size=16M")
	return slices.Concat([]string{"mariadb-install-db"}, common, []string{"--auth-root-authentication-method=normal", "--skip-test-db", "--force"}),
		slices.Concat([]string{server}, common, own)
}

func (s *Server) answers() error {
	conn, err := s.Dial("")
	if err == nil {
		conn.Close()
	}
	return err
}

// Crash ends the server with no chance to tidy up. Restart brings it back.
func (s *Server) Crash() {
	if s.Kind == Postgres { // whose children would outlive a SIGKILL, and keep the next one from starting
		_ = s.Signal(syscall.SIGQUIT)
		_ = s.Wait(30 * time.Second)
	}
	s.Kill()
}

// Stop ends the server and removes its data.
func (s *Server) Stop() {
	s.Crash()
	s.Server.Stop()
	s.port.Release()
	_ = os.RemoveAll(s.dir)
}

// Source is the key for this server in the invalidator's file.
func (s *Server) Source() string {
	if s.Kind == Postgres {
		return "postgres"
	}
	return "mysql"
}

// URL names a database for a login such as user or user:password.
func (s *Server) URL(login, database string) string {
	return fmt.Sprintf("%s://%s@%s/%s", s.Source(), login, s.port.Addr, database)
}

// A Conn is the superuser's connection, for one goroutine at a time.
type Conn struct {
	postgres *pgconn.PgConn
	mysql    *client.Conn
}

// Dial connects to a database, or with "" to none in particular.
func (s *Server) Dial(database string) (c *Conn, err error) {
	c = &Conn{}
	if s.Kind != Postgres {
		c.mysql, err = client.Connect(s.port.Addr, "root", "", database, func(c *client.Conn) error { return c.SetCollation("utf8mb4_general_ci") })
		return c, err
	}
	if database == "" {
		database = "postgres"
	}
	c.postgres, err = pgconn.Connect(context.Background(), s.URL("root", database))
	return c, err
}

// Close ends the connection.
func (c *Conn) Close() {
	if c.mysql != nil {
		_ = c.mysql.Close()
	} else {
		_ = c.postgres.Close(context.Background())
	}
}

// Query runs one statement, and returns the first column of its rows.
func (c *Conn) Query(sql string) (values []string, err error) {
	if c.postgres != nil {
		result := c.postgres.ExecParams(context.Background(), sql, nil, nil, nil, nil).Read()
		for _, row := range result.Rows {
			values = append(values, string(row[0]))
		}
		return values, result.Err
	}
	result, err := c.mysql.Execute(sql)
	if err != nil {
		return nil, err
	}
	defer result.Close()
	for i := 0; result.Resultset != nil && i < result.RowNumber() && err == nil; i++ {
		var value string
		value, err = result.GetString(i, 0)
		values = append(values, strings.Clone(value))
	}
	return values, err
}
