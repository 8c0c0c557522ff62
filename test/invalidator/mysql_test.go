package invalidator_test

import (
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestMySQL(t *testing.T) {
	play(t, *mysqlKind, []scenario{
		{"rows", rows}, {"truncation", truncation}, {"outages", outages}, {"large", large}, {"privileges", leastPrivilege},
		{"values", mysqlValues}, {"rollbacks", mysqlRollbacks}, {"cascades", mysqlCascades}, {"statements", mysqlStatements}, {"look-aside", lookAside},
	}, []scenario{
		{"checks", mysqlChecks}, {"visibility", mysqlVisibility}, {"lost log", mysqlLostLog}, {"crash", crash},
		{"tls", mysqlTLS}, {"no log", mysqlNoLog},
	})
}

func mysqlChecks(r *rig) {
	r.sql("CREATE TABLE odd (id int, f double, v int AS (id + 1) VIRTUAL, g varchar(9) CHARACTER SET gbk)", "CREATE VIEW seen AS SELECT 1 AS id",
		"SET GLOBAL binlog_format = MIXED, GLOBAL binlog_row_image = MINIMAL, GLOBAL binlog_row_metadata = MINIMAL")
	defer r.sql("SET GLOBAL binlog_format = ROW, GLOBAL binlog_row_image = FULL, GLOBAL binlog_row_metadata = FULL")
	r.watch(`odd: {keys: ["${ID}${f}${v}${g}${nope}"]}`, `seen: {keys: ["${id}"]}`, `absent: {keys: ["${id}"]}`)
	r.refuses("SET GLOBAL binlog_format = 'ROW'", "SET GLOBAL binlog_row_image = 'FULL'", "SET GLOBAL binlog_row_metadata = 'FULL'", "9 things to change",
		"f of ~.odd is a double", "v of ~.odd is virtual", "g of ~.odd is in gbk", "has no column nope", "~.seen is not a table", "there is no table ~.absent")
}

// Each key must be spelled as a query returns its column.
func mysqlValues(r *rig) {
	columns := map[string]string{
		"bigint unsigned": "18446744073709551615", "tinyint": "-5", "mediumint unsigned": "16777215", "decimal(9,3)": "-1.5", "year": "2020",
		"varchar(9) CHARACTER SET latin1": "'é€'", "char(80)": "'😀 '", "text": "'text'", "binary(4)": "x'4100'", "varbinary(9)": "x'ff00'",
		"enum('a','é')": "'é'", "set('a','b','c')": "'a,c'", "date": "'2020-01-02'", "datetime(3)": "'2020-01-02 03:04:05.6'", "time": "'-01:02:03'",
		"timestamp NULL": "'2020-01-02 03:04:05'", "varchar(8)": "''",
	}
	if r.mariaDB() {
		columns["uuid"], columns["inet6"] = "'123e4567-e89b-12d3-a456-426655440000'", "'2001:db8::'"
	}
	var names, definitions, values, templates []string
	for kind, value := range columns {
		name := "c" + string(rune('a'+len(names)))
		names, definitions, values = append(names, name), append(definitions, name+" "+kind), append(values, value)
		templates = append(templates, `"~:`+name+`:${`+name+`}"`)
	}
	r.sql("SET time_zone = '+00:00'", "CREATE TABLE kinds ("+strings.Join(definitions, ", ")+")", "INSERT INTO kinds VALUES ("+strings.Join(values, ", ")+")")
	r.start("kinds: {keys: [" + strings.Join(templates, ", ") + "]}")
	var all []string
	for _, name := range names {
		all = append(all, "~:"+name+":"+r.sql("SELECT " + name + " FROM kinds")[0])
	}
	r.deletes(all, "DELETE FROM kinds")

	r.sql("CREATE TABLE other (note text)")
	r.deletes(keys("~:a ~:b ~:c"), "/* cacheproxy: ~:a ~:b */ INSERT INTO other VALUES ('it''s \\' here') -- cacheproxy: ~:c")
	r.keeps(keys("~:d"), "INSERT INTO other VALUES ('/* cacheproxy: ~:d */')", "BEGIN", "DELETE /* cacheproxy: ~:d */ FROM other", "ROLLBACK")
	r.follower.AwaitReady()
}

func mysqlRollbacks(r *rig) {
	r.createItems()
	r.sql("CREATE TABLE plain (id int) ENGINE = MyISAM")
	r.start(items, `plain: {keys: ["~:plain:${id}"]}`)
	r.deletes(keys("~:plain:0"), "INSERT INTO plain VALUES (0)")
	if r.mariaDB() { // MySQL refuses such transactions, with GTIDs
		// A change that cannot be undone makes the server log what is.
		r.fill("~:plain:1", "~:plain:2", "~:item:2", "~:item:3")
		r.sql("BEGIN", "UPDATE items SET n = 1 WHERE id = 2", "SAVEPOINT `a b`", "INSERT INTO plain VALUES (1)", "DELETE FROM items WHERE id = 3", "ROLLBACK TO `a b`", "COMMIT")
		r.gone("~:plain:1", "~:item:2")
		r.keeps(keys("~:item:1"), "BEGIN", "DELETE FROM items WHERE id = 1", "INSERT INTO plain VALUES (2)", "ROLLBACK")
		r.gone("~:plain:2")
		r.present("~:item:3")
	}

	r.keeps(keys("~:item:1"), "XA START 'a'", "DELETE FROM items", "XA END 'a'", "XA PREPARE 'a'", "XA ROLLBACK 'a'")
	r.deletes(keys("~:item:1"), "XA START 'b'", "UPDATE items SET n = 2", "XA END 'b'", "XA COMMIT 'b' ONE PHASE")

	// The keys of a prepared transaction outlive the process that read them.
	r.drain()
	r.fill("~:item:1")
	usual, branch := r.db, r.dial(r.name)
	r.db = branch
	r.sql("XA START 'c', 'Z z', 7", "UPDATE items SET n = 3", "XA END 'c', 'Z z', 7", "XA PREPARE 'c', 'Z z', 7")
	r.db = usual
	r.drain()
	r.follower.Signal(syscall.SIGTERM)
	must(r.T, r.follower.Wait(testbed.Patience))
	r.follower.Restart()
	r.drain()
	r.present("~:item:1")
	r.db = branch
	r.sql("XA COMMIT 'c', 'Z z', 7")
	r.gone("~:item:1")
}

func mysqlCascades(r *rig) {
	r.sql("CREATE TABLE teams (id int PRIMARY KEY, n int)",
		"CREATE TABLE users (id int PRIMARY KEY, team int, FOREIGN KEY (team) REFERENCES teams (id) ON DELETE CASCADE ON UPDATE CASCADE)",
		"CREATE TABLE posts (id int PRIMARY KEY, author int, FOREIGN KEY (author) REFERENCES users (id) ON DELETE SET NULL)",
		"CREATE TABLE codes (id int PRIMARY KEY, n int)", "CREATE TABLE items (id int PRIMARY KEY)",
		"INSERT INTO teams VALUES (1, 0)", "INSERT INTO users VALUES (1, 1)", "INSERT INTO posts VALUES (1, 1)", "INSERT INTO codes VALUES (1, 0)")
	r.watch(`posts: {keys: ["~:${id}"]}`)
	r.refuses("deleting from ~.users changes ~.posts by a foreign key")
	r.start(`posts: {keys: ["ns:~:${id}"], namespace: "ns:~:"}`, `users: {keys: ["~:${id}"], ignore_cascades: true}`, items)
	r.keeps(keys("ns:~:1"), "UPDATE teams SET id = 2", "INSERT INTO users VALUES (2, 2)")
	r.deletes(keys("ns:~:1"), "DELETE FROM teams")

	r.keeps(keys("~:item:1"), "ALTER TABLE items ADD FOREIGN KEY (id) REFERENCES codes (id) ON UPDATE CASCADE", "UPDATE codes SET n = 1")
	r.follower.AwaitReady()
	r.sql("UPDATE codes SET id = 2")
	r.gap("items", r.expand("a change to ~.codes may have cascaded"))
}

// Any session may log in its own way, whatever the server's settings.
func mysqlStatements(r *rig) {
	r.sql("CREATE TABLE items (id int PRIMARY KEY, n int) PARTITION BY HASH (id) PARTITIONS 2", "INSERT INTO items VALUES (1, 0), (2, 0)")
	r.start(`items: {keys: ["ns:~:${id}", "ns:~:n:${n}"], namespace: "ns:~:"}`)
	r.deletes(keys("ns:~:1"), "UPDATE items SET n = 1 WHERE id = 1")
	r.keeps(keys("ns:~:9"), "ALTER TABLE items ADD COLUMN note int", "CREATE TABLE copy LIKE items", "TRUNCATE copy")
	for _, statements := range [][]string{
		{"SET binlog_format = STATEMENT", "UPDATE `~`.`items` SET n = 2", "SET binlog_format = ROW"},
		{"SET binlog_row_image = MINIMAL", "UPDATE items SET n = 3", "SET binlog_row_image = FULL"},
		{"ALTER TABLE items TRUNCATE PARTITION p0"},
		{"RENAME TABLE items TO former, copy TO items"},
	} {
		r.drain()
		r.deletes(keys("ns:~:9"), statements...)
	}
}

func mysqlVisibility(r *rig) {
	r.createItems()
	r.start(items)
	prefix := "SET GLOBAL rpl_semi_sync_source_"
	if r.mariaDB() {
		prefix = "SET GLOBAL rpl_semi_sync_master_"
		r.sql(prefix + "wait_point = AFTER_SYNC")
	}
	r.sql(prefix + "timeout = 60000")
	stalledCommit(r, "UPDATE items SET n = 1 WHERE id = 1", func() { r.settle(); r.sql(prefix + "enabled = ON") }, func() { r.sql(prefix + "enabled = OFF") })

	// The commit that fills a file.
	r.sql("SET GLOBAL max_binlog_size = 8192", "CREATE TABLE padding (note text)")
	defer r.sql("SET GLOBAL max_binlog_size = DEFAULT")
	stalledCommit(r, "UPDATE items SET n = 2 WHERE id = 1 AND '"+strings.Repeat("x", 9000)+"' <> ''",
		func() { r.settle(); r.sql(prefix + "enabled = ON") }, func() { r.sql(prefix + "enabled = OFF") })
}

// settle waits until the invalidator has saved all that there is, after which it writes no more.
func (r *rig) settle() {
	r.Helper()
	r.drain()
	saved, position := "", "SELECT position FROM cacheproxy_invalidator"
	testbed.Eventually(r.T, "the position to be saved", func() bool {
		if saved = r.sql(position)[0]; r.mariaDB() { // all but the save itself
			return r.sql("SELECT SUBSTRING_INDEX(@@gtid_binlog_pos, '-', -1) - SUBSTRING_INDEX('" + saved + "', '-', -1) <= 1")[0] == "1"
		}
		return r.sql("SELECT GTID_SUBTRACT(@@gtid_executed, '" + saved + "') NOT REGEXP ':[0-9]+-'")[0] == "1"
	})
}

func mysqlLostLog(r *rig) {
	r.createItems()
	r.start(items)
	resume := func() {
		r.Helper()
		r.fill("ns:~-flag:9")
		r.follower.Restart()
		r.gone("ns:~-flag:9")
		r.gap("items", "the log was purged, reset or damaged")
		r.drain()
		r.follower.Kill()
	}
	reset := "RESET BINARY LOGS AND GTIDS"
	if r.mariaDB() {
		reset = "RESET MASTER"
	}
	// As after a failover to a replica that was behind: the row fits the log, and both are older.
	r.settle()
	r.follower.Pause()
	for _, id := range r.sql("SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'") {
		_, _ = r.db.Query("KILL " + id) // an earlier scenario's may just have ended
	}
	position := map[bool]string{true: "@@gtid_binlog_pos", false: "@@gtid_executed"}[r.mariaDB()]
	r.sql(reset, "UPDATE items SET n = 7", "SET @position = "+position, "UPDATE cacheproxy_invalidator SET position = @position")
	r.follower.Resume()
	r.gap("items", "the database has lost transactions")

	r.follower.Kill()
	r.sql("UPDATE items SET n = 1", "FLUSH BINARY LOGS")
	testbed.Eventually(r.T, "the old files to go", func() bool {
		files := r.sql("SHOW BINARY LOGS")
		r.sql("PURGE BINARY LOGS TO '" + files[len(files)-1] + "'")
		return len(files) == 1
	})
	resume()

	r.sql(reset)
	resume()

	// A new log that has grown past the saved position, which the server then takes for good.
	r.sql(reset)
	for range 30 {
		r.sql("UPDATE items SET n = n + 1")
	}
	resume()
}

func mysqlTLS(r *rig) {
	certificate, key := r.certificate()
	other, _ := r.certificate()
	r.createItems()
	r.restartServer("--ssl-cert="+certificate, "--ssl-key="+key)
	r.sql("CREATE USER ~@localhost IDENTIFIED BY 'secret' REQUIRE SSL", "GRANT ALL ON *.* TO ~@localhost")
	r.login, r.source = "~:secret", "url_env: DATABASE_URL, tls: {ca_file: "+other+"}"
	r.watch(items)
	if output, err := r.command("check"); err == nil || !strings.Contains(output, "certificate") {
		r.Errorf("it trusted a stranger: %s", output)
	}
	r.source = "url_env: DATABASE_URL, tls: {ca_file: " + certificate + "}"
	r.start(items)
	r.deletes(keys("~:item:1"), "DELETE FROM items")
	r.server.Args = r.server.Args[:len(r.server.Args)-2] // the files go with this scenario
}

func mysqlNoLog(r *rig) {
	r.restartServer("--skip-log-bin")
	r.watch()
	r.refuses("log_bin is OFF")
}
