package invalidator_test

import (
	"encoding/base64"
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/cacheproxy/cacheproxy/test/database"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// These scenarios are the same for every database.

func rows(r *rig) {
	r.sql("CREATE TABLE users (id int PRIMARY KEY, email varchar(80), team int)", "CREATE TABLE other (id int)")
	if r.postgres() {
		r.sql("ALTER TABLE users REPLICA IDENTITY FULL")
	}
	r.start(`users: {keys: ["~:user:${id}", "~:email:${email|lower}", "ns:~-team-${team}:"]}`)
	r.deletes(keys("~:user:1 ~:email:a@x ns:~-team-7:members"), "INSERT INTO users VALUES (1, 'A@x', 7), (2, NULL, 8)")
	r.drain()
	r.deletes(keys("~:user:1 ~:email:a@x ~:email:é@x"), "UPDATE users SET email = 'é@x' WHERE id = 1")
	r.deletes(keys("~:user:2 ~:user:3"), "UPDATE users SET id = 3 WHERE id = 2")
	r.keeps(keys("~:user:1 ~:email: ns:~-team-7:members"), "UPDATE users SET team = 9 WHERE id = 3", "INSERT INTO other VALUES (1)", "UPDATE other SET id = 2")
	r.keeps(keys("~:user:1"), "BEGIN", "DELETE FROM users", "ROLLBACK")
	r.keeps(keys("~:user:1"), "BEGIN", "UPDATE users SET team = 1 WHERE id = 3", "SAVEPOINT a", "DELETE FROM users", "ROLLBACK TO SAVEPOINT a", "COMMIT")

	// Columns are found by name, in each row as it was written.
	r.follower.Pause()
	r.fill("~:user:4", "~:user:5", "~:email:e@x")
	r.sql("INSERT INTO users VALUES (4, 'd@x', 1)", "ALTER TABLE users DROP COLUMN email", "ALTER TABLE users ADD COLUMN email varchar(80)", "INSERT INTO users VALUES (5, 1, 'e@x')")
	r.follower.Resume()
	r.gone("~:user:4", "~:user:5", "~:email:e@x")
	r.follower.AwaitReady()
	r.sql("ALTER TABLE users RENAME COLUMN email TO mail", "DELETE FROM users WHERE id = 5")
	r.follower.AwaitUnready("has no column email")
	r.drain() // the other tables are still followed
	r.sql("ALTER TABLE users RENAME COLUMN mail TO email")
	r.gap("users", "a row had no column email")
}

func truncation(r *rig) {
	r.createItems()
	for _, table := range keys("spaced implied mistaken") {
		r.sql("CREATE TABLE " + table + " (id int PRIMARY KEY)")
	}
	r.start(items, `spaced: {keys: ["ns:~:${id}"], namespace: "ns:~:"}`, `implied: {keys: ["ns:~-i:", "ns:~-i:${id}"]}`,
		`mistaken: {keys: ["~:m:${id}"], namespace: "~:m:"}`)
	r.deletes(keys("ns:~:1 ns:~:2 ns:~-i:1"), "TRUNCATE spaced", "TRUNCATE implied")
	r.drain()
	r.follower.AwaitReady()

	// The pool has no such pattern, so that delete proves nothing.
	r.sql("TRUNCATE mistaken")
	r.follower.AwaitLogged("deleting its namespace left a key")
	r.gap("mistaken", "TRUNCATE")

	r.sql("TRUNCATE items")
	r.follower.AwaitUnready("TRUNCATE")
	r.drain()
	r.follower.Signal(syscall.SIGTERM) // which saves a position past it
	must(r.T, r.follower.Wait(testbed.Patience))
	r.follower.Restart()
	r.drain()
	r.gap("items", "TRUNCATE")

	r.deletes(keys("ns:~:1"), "DROP TABLE spaced", "CREATE TABLE spaced (id int PRIMARY KEY)")
	r.follower.AwaitReady()
	r.deletes(keys("ns:~:1"), "INSERT INTO spaced VALUES (1)")
}

func outages(r *rig) {
	r.createItems()
	relay := testbed.StartRelay(r.T, r.proxy.Addr("main"))
	r.target = "protocol: redis, address: " + relay.Addr
	r.start(items)
	first, second := r.follower, r.spawn()
	second.AwaitUnready("standing by")

	// The first reads the change, has time to save its position, and dies with the delete owed.
	relay.Cut()
	r.fill("~:item:1", "~:item:2")
	r.sql("UPDATE items SET n = 1 WHERE id = 1")
	testbed.Eventually(r.T, "the lag to show", func() bool {
		return first.Metric("delete_failures_total") >= 6 && first.Metric("lag_seconds") > 1 && first.Metric("retained_log_bytes") > 0
	})
	first.AwaitUnready("the target cannot be used")
	first.Kill()
	r.sql("UPDATE items SET n = 1 WHERE id = 2")
	r.present("~:item:1")
	relay.Heal()
	second.AwaitReady()
	r.gone("~:item:1", "~:item:2")
	testbed.Eventually(r.T, "the lag to end", func() bool { return second.Metric("lag_seconds") == 0 })
}

func crash(r *rig) {
	r.createItems()
	r.start(items)
	r.follower.Pause()
	r.fill("~:item:1")
	r.sql("UPDATE items SET n = 1 WHERE id = 1")
	r.server.Crash()
	r.follower.Resume()
	r.follower.AwaitUnready("connecting")
	must(r.T, r.server.Restart())
	r.db = r.dial(r.name)
	r.gone("~:item:1")
	r.deletes(keys("~:item:2"), "DELETE FROM items WHERE id = 2")
	r.follower.AwaitReady()
}

// invisible requires that a key stays while its change is in the log but hidden, until release.
func (r *rig) invisible(key string, read float64, release func()) {
	r.Helper()
	testbed.Eventually(r.T, "the change to be read", func() bool { return r.follower.Metric("rows_total") > read })
	time.Sleep(300 * time.Millisecond) // nothing marks a delete that is not sent
	r.present(key)
	release()
	r.gone(key)
}

// stalledCommit has a commit wait for a replica that does not exist.
func stalledCommit(r *rig, statement string, stall, release func()) {
	r.Helper()
	r.drain()
	read := r.follower.Metric("rows_total")
	r.fill("~:item:1")
	before := r.sql("SELECT n FROM items WHERE id = 1")[0]
	writer, done := r.dial(r.name), make(chan error, 1)
	stall()
	go func() { _, err := writer.Query(statement); done <- err }()
	r.invisible("~:item:1", read, func() {
		if r.sql("SELECT n FROM items WHERE id = 1")[0] != before {
			r.Error("the change was not hidden, so this tests nothing")
		}
		release()
	})
	must(r.T, <-done)
}

// large has more keys than any queue or buffer holds.
func large(r *rig) {
	const rows, padding = 9000, 1000
	r.sql("CREATE TABLE items (id int PRIMARY KEY)")
	long := strings.Repeat("x", padding)
	r.start(`items: {keys: ["~:` + long + `${id}"]}`)
	values := make([]string, rows)
	for i := range values {
		values[i] = fmt.Sprintf("(%d)", i)
	}
	r.deletes([]string{"~:" + long + "0", fmt.Sprint("~:", long, rows-1)}, "INSERT INTO items VALUES "+strings.Join(values, ","))
	testbed.Eventually(r.T, "every row to be counted", func() bool { return r.follower.Metric("deletes_total") >= rows })
}

func memcachedKeys(r *rig) {
	r.sql("CREATE TABLE pages (path varchar(400) PRIMARY KEY)")
	r.target = "protocol: memcached, address: " + r.proxy.Addr("pages")
	r.start(`pages: {keys: ["ns:~:${path}"], namespace: "ns:~:"}`)
	cache := testbed.DialMemcached(r.T, r.proxy.Addr("pages"))
	gone := func(key string) {
		r.Helper()
		testbed.Eventually(r.T, key+" to go", func() bool { return cache.Do("mg "+key) == "EN" })
	}
	spaced := base64.StdEncoding.EncodeToString([]byte(r.expand("ns:~:a b")))
	cache.Do("ms "+spaced+" 1 b", "v")
	cache.Set(r.expand("ns:~:last"), "v")
	cache.Set(r.name, "v")
	if reply := cache.Do("mg " + spaced + " b"); reply != "HD" {
		r.Fatal(reply)
	}
	r.sql("INSERT INTO pages VALUES ('a b'), ('" + strings.Repeat("x", 300) + "'), ('x\r\ndelete ~'), ('last')")
	gone(spaced + " b")
	gone(r.expand("ns:~:last"))
	if _, found := cache.Get(r.name); !found || r.follower.Metric("keys_skipped_total") != 1 {
		r.Errorf("a value ran as a command (%v), or the long key was not counted", !found)
	}
	cache.Set(r.expand("ns:~:other"), "v")
	r.sql("TRUNCATE pages")
	gone(r.expand("ns:~:other"))
	r.follower.AwaitReady()
}

// leastPrivilege starts with a login that may do nothing, and runs what the messages say.
func leastPrivilege(r *rig) {
	const password = "hunter2secret"
	r.createItems()
	r.login = "~:" + password
	r.watch(items)
	output := r.refuses("refused the login")
	if r.postgres() {
		r.sql("CREATE ROLE ~ LOGIN PASSWORD '" + password + "'")
	} else {
		r.sql("CREATE USER ~@localhost IDENTIFIED BY '" + password + "'")
	}
	for range 2 {
		said := r.refuses("run: ")
		output += said
		for line := range strings.Lines(said) {
			if _, fix, found := strings.Cut(line, "run: "); found && !strings.HasPrefix(line, "{") {
				r.sql(strings.Split(fix, "; ")...)
			}
		}
	}
	r.start(items)
	r.deletes(keys("~:item:1"), "DELETE FROM items")
	r.login = "~:" + password + "/%zz"
	if output += r.refuses("URL") + r.follower.Log(); strings.Contains(output, password) {
		r.Errorf("the password was shown:\n%s", output)
	}
}

func (r *rig) mariaDB() bool { return r.server.Kind == database.MariaDB }
