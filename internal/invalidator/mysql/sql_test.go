package mysql

import (
	"strings"
	"testing"
)

var causes = map[string]string{
	"/* a */ truncate t":                                       "TRUNCATE",
	"/*!40000 DROP TABLE t */":                                 "DROP TABLE",
	"SET STATEMENT lock_wait_timeout=1 FOR TRUNCATE t":         "TRUNCATE",
	"ALTER ONLINE TABLE t RENAME u":                            "RENAME TABLE",
	"ALTER TABLE a EXCHANGE PARTITION p WITH TABLE t":          "ALTER TABLE EXCHANGE PARTITION",
	"ALTER TABLE t RENAME COLUMN a TO b":                       "",
	"ALTER TABLE t COMMENT 'DROP PARTITION', DROP `partition`": "",
	"DROP TEMPORARY TABLE t":                                   "",
	"-- TRUNCATE t\nANALYZE TABLE t":                           "",
}

func TestStatementsThatHideRows(t *testing.T) {
	for sql, want := range causes {
		if got := split(sql).unloggedRows(); got != want {
			t.Errorf("%s: got %q, want %q", sql, got, want)
		}
	}
}

func FuzzStatement(f *testing.F) {
	for sql := range causes {
		f.Add(sql)
	}
	f.Add("CREATE TABLE `a``b` (FOREIGN KEY (`a`) REFERENCES `d`.`p` (`id`) ON DELETE CASCADE, FOREIGN KEY) # cacheproxy: k '\\")
	f.Fuzz(func(t *testing.T, sql string) {
		s := split(sql)
		s.unloggedRows()
		s.names("d")
		s.references("d")
		// What stands in a string is never a comment.
		if keys := appendNamedKeys(nil, "DO "+literal(sql+"/* cacheproxy: a */")+" /* cacheproxy: b */"); len(keys) != 1 || string(keys[0]) != "b" {
			t.Errorf("got %q", keys)
		}
	})
}

func TestURLs(t *testing.T) {
	for text, want := range map[string]login{
		"mysql://u:p%40ss@h/d":              {"u", "p@ss", "h:3306", "d"},
		"mariadb://u@[::1]:7":               {"u", "", "[::1]:7", ""},
		"mysql://u@/d?socket=/run/s":        {"u", "", "/run/s", "d"},
		"u:p@ss@tcp(h:7)/d?parseTime=true":  {"u", "p@ss", "h:7", "d"},
		"mysql://u:hunter2@h/d?ssl-mode=on": {},
		"mysql://u:12/hunter2@h/d":          {},
		"postgres://u:hunter2@h/d":          {},
	} {
		got, err := parseURL(text)
		if got != want || (err == nil) == (want == login{}) || err != nil && strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, %v", text, got, err)
		}
	}
}
