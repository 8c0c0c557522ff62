// Package invalidator_test drives `cacheproxy invalidator` against real databases.
package invalidator_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/database"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

var mysqlKind = flag.String("mysql", database.MariaDB, "the `server` that TestMySQL runs: mariadb, or mysql for the mysqld on the PATH")

func TestMain(m *testing.M) { testbed.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A site is one database server and one proxy, which scenarios share.
type site struct {
	server *database.Server
	proxy  *testbed.Proxy
	rigs   atomic.Int32
}

type scenario struct {
	name string
	run  func(*rig)
}

// play runs the first scenarios together, and then in turn those that upset the whole server.
func play(t *testing.T, kind string, together, alone []scenario) {
	t.Parallel()
	server, err := database.Start(kind)
	must(t, err)
	t.Cleanup(server.Stop)
	s := &site{server: server, proxy: testbed.StartProxy(t, testbed.ProxyConfig{Threads: 1, Routing: testbed.Routing(
		testbed.RedisPool("main", testbed.Redis(t).Addr, testbed.Redis(t).Addr).With(namespaces),
		testbed.MemcachedPool("pages", testbed.Memcached(t).Addr).With(namespaces),
		testbed.RedisPool("fenced", testbed.Redis(t).Addr).With(fence),
	)})}
	t.Run("together", func(t *testing.T) {
		for _, one := range together {
			t.Run(one.name, func(t *testing.T) { t.Parallel(); one.run(s.newRig(t)) })
		}
	})
	for _, one := range alone {
		t.Run(one.name, func(t *testing.T) { one.run(s.newRig(t)) })
	}
}

const (
	namespaces = `namespaces: [{pattern: "ns:*:", max_ttl: 1h}]`
	fence      = "stampede: {fence: 30s}"
)

// A rig is one scenario's database, config and keys. In its SQL and config, and in
// keys, ~ stands for its name.
type rig struct {
	*testing.T
	*site
	name   string
	schema string
	db     *database.Conn
	cache  *testbed.RedisConn

	login, source, target, tables string
	follower                      *testbed.Invalidator
}

func (s *site) newRig(t *testing.T) *rig {
	r := &rig{T: t, site: s, name: fmt.Sprint("rig", s.rigs.Add(1)), login: "root", source: "url_env: DATABASE_URL"}
	r.target, r.cache = "protocol: redis, address: "+s.proxy.Addr("main"), testbed.DialRedis(t, s.proxy.Addr("main"))
	if r.schema = r.name; r.postgres() {
		r.schema = "public"
	}
	r.db = r.dial("")
	r.sql("CREATE DATABASE ~")
	r.db = r.dial(r.name)
	r.sql("CREATE TABLE flag (id int PRIMARY KEY, n int)", "INSERT INTO flag VALUES (1, 0)")
	return r
}

func (r *rig) postgres() bool { return r.server.Kind == database.Postgres }

func (r *rig) expand(text string) string { return strings.ReplaceAll(text, "~", r.name) }

func (r *rig) dial(name string) *database.Conn {
	r.Helper()
	conn, err := r.server.Dial(name)
	must(r.T, err)
	r.Cleanup(conn.Close)
	return conn
}

// sql runs statements, and returns what the last gave.
func (r *rig) sql(statements ...string) (values []string) {
	r.Helper()
	for _, statement := range statements {
		var err error
		if values, err = r.db.Query(r.expand(statement)); err != nil {
			r.Fatalf("%s: %v", statement, err)
		}
	}
	return values
}

// restartServer adds to its arguments for good.
func (r *rig) restartServer(args ...string) {
	r.Helper()
	r.server.Crash()
	r.server.Args = append(r.server.Args, args...)
	must(r.T, r.server.Restart())
	r.db = r.dial(r.name)
}

// watch sets the tables, each as in `items: {keys: [...]}`.
func (r *rig) watch(tables ...string) {
	r.tables = ""
	for _, table := range append(tables, `flag: {keys: ["ns:~-flag:${id}"], namespace: "ns:~-flag:"}`) {
		r.tables += "  " + r.schema + "." + table + "\n"
	}
}

func (r *rig) config() string {
	return r.expand(fmt.Sprintf("name: ~\nsource: {%s: {%s}}\ntarget: {%s}\ntables:\n%s", r.server.Source(), r.source, r.target, r.tables))
}

func (r *rig) env() string { return "DATABASE_URL=" + r.server.URL(r.expand(r.login), r.name) }

func (r *rig) spawn() *testbed.Invalidator {
	r.Helper()
	return testbed.StartInvalidator(r.T, r.config(), r.env())
}

func (r *rig) start(tables ...string) {
	r.Helper()
	r.watch(tables...)
	r.follower = r.spawn()
	r.follower.AwaitReady()
}

// command runs the invalidator to its end.
func (r *rig) command(args ...string) (output string, err error) {
	path := filepath.Join(r.TempDir(), "invalidator.yaml")
	must(r.T, os.WriteFile(path, []byte("admin: 127.0.0.1:0\n"+r.config()), 0o600))
	ctx, cancel := context.WithTimeout(r.Context(), testbed.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, testbed.Binary(r.T), slices.Concat([]string{"invalidator", "--config", path}, args)...)
	cmd.Env = append(os.Environ(), r.env())
	text, err := cmd.CombinedOutput()
	return string(text), err
}

// refuses requires that it does not start, and says each of the texts.
func (r *rig) refuses(texts ...string) (output string) {
	r.Helper()
	output, err := r.command()
	for _, text := range texts {
		if err == nil || !strings.Contains(output, r.expand(text)) {
			r.Fatalf("want a failure with %q, got %v:\n%s", text, err, output)
		}
	}
	return output
}

// gap requires that it turns unready for a cause, and ready once that is acknowledged.
func (r *rig) gap(table, cause string) {
	r.Helper()
	r.follower.AwaitUnready(r.schema + "." + table + ": " + cause)
	if r.follower.Metric("stale", "table="+r.schema+"."+table) != 1 {
		r.Error("the metric does not show the gap")
	}
	if output, err := r.command("acknowledge"); err != nil || !strings.Contains(output, cause) {
		r.Fatalf("acknowledge: %v: %s", err, output)
	}
	r.follower.AwaitReady()
}

func (r *rig) fill(keys ...string) {
	r.Helper()
	for _, key := range keys {
		r.cache.Want("OK", "SET", r.expand(key), "old")
	}
}

func (r *rig) gone(keys ...string) {
	r.Helper()
	for _, key := range keys {
		testbed.Eventually(r.T, key+" to go", func() bool { return r.cache.Do("GET", r.expand(key)).Null })
	}
}

func (r *rig) present(keys ...string) {
	r.Helper()
	for _, key := range keys {
		if r.cache.Do("GET", r.expand(key)).Null {
			r.Errorf("%s was deleted", key)
		}
	}
}

// drain returns once all that has committed is dealt with. It takes two rounds,
// as the deletes of one batch reach different servers in any order.
func (r *rig) drain() {
	r.Helper()
	for range 2 {
		r.fill("ns:~-flag:1")
		r.sql("UPDATE flag SET n = n + 1")
		r.gone("ns:~-flag:1")
	}
}

// deletes requires that the statements delete the keys.
func (r *rig) deletes(keys []string, statements ...string) {
	r.Helper()
	r.fill(keys...)
	r.sql(statements...)
	r.gone(keys...)
}

// keeps requires that the statements leave the keys.
func (r *rig) keeps(keys []string, statements ...string) {
	r.Helper()
	r.drain()
	r.fill(keys...)
	r.sql(statements...)
	r.drain()
	r.present(keys...)
}

func keys(text string) []string { return strings.Fields(text) }

const items = `items: {keys: ["~:item:${id}"]}`

func (r *rig) createItems() {
	r.Helper()
	r.sql("CREATE TABLE items (id int PRIMARY KEY, n int)", "INSERT INTO items VALUES (1, 0), (2, 0), (3, 0)")
}
