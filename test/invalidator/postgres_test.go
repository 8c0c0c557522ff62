package invalidator_test

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/database"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestPostgres(t *testing.T) {
	play(t, database.Postgres, []scenario{
		{"rows", rows}, {"truncation", truncation}, {"outages", outages}, {"large", large}, {"memcached", memcachedKeys},
		{"privileges", leastPrivilege}, {"checks", postgresChecks}, {"values", postgresValues}, {"partitions", postgresPartitions},
		{"lost key", postgresLostKey}, {"look-aside", lookAside}, {"failing server", failingServer}, {"logins", logins},
	}, []scenario{
		{"visibility", postgresVisibility}, {"lost slot", postgresLostSlot}, {"crash", crash}, {"no log", postgresNoLog},
	})
}

func postgresChecks(r *rig) {
	r.sql("CREATE TABLE keyless (id int)", "CREATE UNLOGGED TABLE fleeting (id int PRIMARY KEY)", "CREATE VIEW seen AS SELECT 1 AS id",
		"CREATE TABLE users (id int, email text, twice int GENERATED ALWAYS AS (id * 2) STORED, PRIMARY KEY (id) INCLUDE (email))",
		"CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE)", "CREATE TABLE parted (id int) PARTITION BY RANGE (id)")
	tables := []string{`users: {keys: ["${email}${twice}${nope}"]}`}
	for _, name := range keys("keyless fleeting seen deferred parted absent") {
		tables = append(tables, name+`: {keys: ["${id}"]}`)
	}
	r.watch(tables...)
	r.refuses("ALTER TABLE public.keyless REPLICA IDENTITY FULL", "ALTER TABLE public.fleeting SET LOGGED", "public.seen is not a table",
		"ALTER TABLE public.deferred REPLICA IDENTITY FULL", "ALTER TABLE public.parted ADD PRIMARY KEY", "there is no table public.absent",
		"lacks the old value of email; run: ALTER TABLE public.users REPLICA IDENTITY FULL", "twice of public.users is generated", "has no column nope; it has id, email, twice")
	r.sql("INSERT INTO keyless VALUES (1)", "UPDATE keyless SET id = 2") // fails if it was published
	r.watch()
	if output, err := r.command("check"); err != nil || !strings.Contains(output, "max_slot_wal_keep_size is unlimited") {
		r.Errorf("check: %v: %s", err, output)
	}
	if made := r.sql("SELECT pubname FROM pg_publication UNION SELECT slot_name FROM pg_replication_slots WHERE slot_name = '~'"); len(made) > 0 {
		r.Errorf("it left %v", made)
	}
}

func postgresValues(r *rig) {
	r.sql(`CREATE TABLE "Odd ""one" (id bytea PRIMARY KEY, at timestamptz, body text, n int)`, `ALTER TABLE "Odd ""one" REPLICA IDENTITY FULL`,
		`ALTER TABLE "Odd ""one" ALTER body SET STORAGE EXTERNAL`, "ALTER DATABASE ~ SET TimeZone = 'Asia/Tokyo'", "ALTER DATABASE ~ SET bytea_output = 'escape'",
		"CREATE TABLE parent (id int PRIMARY KEY)", "CREATE TABLE child (id int PRIMARY KEY REFERENCES parent ON DELETE CASCADE)",
		"INSERT INTO parent VALUES (1)", "INSERT INTO child VALUES (1)")
	r.start(`Odd "one: {keys: ["~:${id|hex}", "~:${at}", "~:${body}"]}`, `child: {keys: ["~:child:${id}"]}`)
	body := strings.Repeat("long", 3000)
	all := []string{"~:00ff", "~:2020-01-02 02:04:05+00", "~:" + body}
	r.deletes(all, `INSERT INTO "Odd ""one" VALUES ('\x00ff', '2020-01-02 03:04:05+01', '`+body+`', 0)`)
	r.deletes(all, `UPDATE "Odd ""one" SET n = 1`) // which leaves the body out of the new row
	r.deletes(keys("~:child:1"), "DELETE FROM parent")

	r.deletes([]string{"~:a", "~:b c"}, `SELECT pg_logical_emit_message(true, 'cacheproxy', E'~:a\n__cacheproxy:x\n\n~:b c')`)
	r.keeps(keys("~:a"), "BEGIN", "SELECT pg_logical_emit_message(true, 'cacheproxy', '~:a')", "ROLLBACK", "SELECT pg_logical_emit_message(true, 'other', '~:a')")
	r.deletes(keys("~:a"), "SELECT pg_logical_emit_message(false, 'cacheproxy', '~:a')", "INSERT INTO parent VALUES (5)")
	r.follower.AwaitReady()

	// Writes to other tables must not pile up behind the slot.
	end := r.sql("INSERT INTO parent VALUES (6)", "SELECT pg_current_wal_lsn()")[0]
	testbed.Eventually(r.T, "the slot to move", func() bool {
		return r.sql("SELECT confirmed_flush_lsn >= '" + end + "' FROM pg_replication_slots WHERE slot_name = '~'")[0] == "t"
	})
}

func postgresPartitions(r *rig) {
	r.sql("CREATE TABLE items (id int PRIMARY KEY, n int) PARTITION BY RANGE (id)", "CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10)",
		"CREATE TABLE high (n int, id int PRIMARY KEY)", "INSERT INTO high VALUES (0, 25)")
	r.start(items)
	r.deletes(keys("~:item:1"), "INSERT INTO items VALUES (1, 0)")
	r.deletes(keys("~:item:1 ~:item:11"), "BEGIN", "CREATE TABLE middle PARTITION OF items FOR VALUES FROM (10) TO (20)", "UPDATE items SET id = 11", "COMMIT")
	r.sql("TRUNCATE middle")
	r.gap("items", "TRUNCATE")
	r.sql("ALTER TABLE items ATTACH PARTITION high FOR VALUES FROM (20) TO (30)")
	r.gap("items", "a partition was attached")
	r.deletes(keys("~:item:25"), "DELETE FROM items")
	r.sql("DROP TABLE low")
	r.gap("items", "a partition was dropped")
}

func postgresLostKey(r *rig) {
	r.createItems()
	r.start(items)
	r.sql("ALTER TABLE items DROP CONSTRAINT items_pkey")
	r.follower.AwaitUnready("REPLICA IDENTITY FULL")
	r.sql("UPDATE items SET n = 1", "ALTER TABLE items REPLICA IDENTITY FULL") // the first fails while it is published
	testbed.Eventually(r.T, "it to be published again", func() bool { return len(r.sql("SELECT 1 FROM pg_publication_tables WHERE tablename = 'items'")) > 0 })
	r.gap("items", "it was dropped, renamed or replaced, or could not be published")
	r.deletes(keys("~:item:1"), "DELETE FROM items")
}

func postgresVisibility(r *rig) {
	r.createItems()
	standby, err := r.server.StartStandby()
	must(r.T, err)
	r.Cleanup(standby.Stop)
	r.source += ", replicas: [{url_file: " + r.file(standby.URL("root", r.name)+"\r\n") + "}]"
	r.start(items)
	standbys := func(names string) func() {
		return func() {
			r.sql("ALTER SYSTEM SET synchronous_standby_names = '"+names+"'", "SELECT pg_reload_conf()")
			testbed.Eventually(r.T, "the setting to apply", func() bool { return r.sql("SHOW synchronous_standby_names")[0] == names })
		}
	}
	defer standbys("")()
	// Commits heed the setting only once the checkpointer has read it.
	stalledCommit(r, "UPDATE items SET n = 1 WHERE id = 1", func() { standbys("absent")(); r.sql("CHECKPOINT") }, standbys(""))

	replica, err := standby.Dial(r.name)
	must(r.T, err)
	defer replica.Close()
	ask := func(sql string) string { values, err := replica.Query(sql); must(r.T, err); return values[0] }
	ask("SELECT pg_wal_replay_pause()")
	testbed.Eventually(r.T, "the standby to pause", func() bool { return ask("SELECT pg_get_wal_replay_pause_state()") == "paused" })
	read := r.follower.Metric("rows_total")
	r.fill("~:item:2")
	r.sql("DELETE FROM items WHERE id = 2")
	r.invisible("~:item:2", read, func() { ask("SELECT pg_wal_replay_resume()") })

	standbys("ANY 1 (a, *)")()
	r.refuses("synchronous_standby_names would take the invalidator for a standby")
}

func postgresLostSlot(r *rig) {
	r.createItems()
	r.start(items)
	stop := func() {
		r.follower.Kill()
		testbed.Eventually(r.T, "the slot to be free", func() bool { return r.sql("SELECT active FROM pg_replication_slots WHERE slot_name = '~'")[0] == "f" })
		r.fill("ns:~-flag:9")
	}
	resume := func() {
		r.Helper()
		r.follower.Restart()
		r.gone("ns:~-flag:9")
		r.gap("items", "the replication slot or its publication was lost")
		r.drain()
	}
	stop()
	r.sql("SELECT pg_drop_replication_slot('~')")
	resume()

	stop()
	r.sql("DROP PUBLICATION ~", "UPDATE items SET n = 1")
	resume()

	stop()
	r.sql("ALTER SYSTEM SET max_slot_wal_keep_size = 0", "SELECT pg_reload_conf()")
	testbed.Eventually(r.T, "the slot to be given up", func() bool {
		return r.sql("UPDATE items SET n = n + 1", "SELECT pg_switch_wal()", "CHECKPOINT", "SELECT wal_status FROM pg_replication_slots WHERE slot_name = '~'")[0] == "lost"
	})
	r.sql("ALTER SYSTEM RESET max_slot_wal_keep_size", "SELECT pg_reload_conf()")
	resume()
}

func postgresNoLog(r *rig) {
	testbed.Eventually(r.T, "the slots to go", func() bool { // with one, the server would not start
		return len(r.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active", "SELECT 1 FROM pg_replication_slots")) == 0
	})
	r.restartServer("--wal_level=replica", "--max_replication_slots=0")
	r.watch()
	r.refuses("ALTER SYSTEM SET wal_level = logical", "ALTER SYSTEM SET max_replication_slots")
}
