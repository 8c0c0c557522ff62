package mysql

import (
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

// The log has the text of statements. All that is needed of it is the comments, the
// first few words and the names, so it is split into tokens and not parsed.

type tokenKind uint8

const (
	word   tokenKind = iota // a keyword, a bare name or a number
	quoted                  // a name in backticks, or in double quotes, where it may also be text
	text
	symbol
	comment
)

type token struct {
	kind tokenKind
	text string
}

func (t token) is(keyword string) bool {
	return (t.kind == word || t.kind == symbol) && strings.EqualFold(t.text, keyword)
}

func (t token) isName() bool { return t.kind == word || t.kind == quoted }

func isWordByte(c byte) bool {
	return c >= 0x80 || c == '_' || c == '$' || '0' <= c && c <= '9' || 'a' <= c|0x20 && c|0x20 <= 'z'
}

// nextToken cuts a token from sql, which must not be empty. White space is an empty comment.
func nextToken(sql string) (t token, rest string) {
	switch c := sql[0]; {
	case c <= ' ':
		return token{kind: comment}, sql[1:]
	case isWordByte(c):
		end := 1
		for end < len(sql) && isWordByte(sql[end]) {
			end++
		}
		return token{word, sql[:end]}, sql[end:]
	case c == '`' || c == '"' || c == '\'':
		return nextQuoted(sql)
	case strings.HasPrefix(sql, "/*!"), strings.HasPrefix(sql, "/*M!"): // the server runs what these hold
		_, rest, _ = strings.Cut(sql, "!")
		return token{kind: comment}, strings.TrimLeft(rest, "0123456789")
	case strings.HasPrefix(sql, "/*"):
		t.text, rest, _ = strings.Cut(sql[2:], "*/")
	case c == '#':
		t.text, rest, _ = strings.Cut(sql[1:], "\n")
	case strings.HasPrefix(sql, "--") && (len(sql) == 2 || sql[2] <= ' '):
		t.text, rest, _ = strings.Cut(sql[2:], "\n")
	default:
		return token{symbol, sql[:1]}, sql[1:]
	}
	return token{comment, t.text}, rest
}

func nextQuoted(sql string) (t token, rest string) {
	mark := sql[:1]
	for i := 1; i < len(sql); i++ {
		switch {
		case sql[i] == '\\' && mark != "`", sql[i] == mark[0] && strings.HasPrefix(sql[i+1:], mark):
			i++
		case sql[i] == mark[0] && mark == "'":
			return token{text, sql[1:i]}, sql[i+1:]
		case sql[i] == mark[0]:
			return token{quoted, strings.ReplaceAll(sql[1:i], mark+mark, mark)}, sql[i+1:]
		}
	}
	return token{text, sql[1:]}, ""
}

// appendNamedKeys adds the keys that a statement names, as in /* cacheproxy: a b */.
func appendNamedKeys(keys [][]byte, sql string) [][]byte {
	if !strings.Contains(sql, change.Label+":") {
		return keys
	}
	for sql != "" {
		var t token
		t, sql = nextToken(sql)
		if names, ok := strings.CutPrefix(strings.TrimSpace(t.text), change.Label+":"); ok && t.kind == comment {
			for name := range strings.FieldsSeq(names) {
				keys = append(keys, []byte(name))
			}
		}
	}
	return keys
}

// A statement is tokens, with no comments.
type statement []token

func split(sql string) (s statement) {
	for sql != "" {
		var t token
		if t, sql = nextToken(sql); t.kind != comment {
			s = append(s, t)
		}
	}
	// MariaDB's SET STATEMENT a = b FOR ...
	if s.starts("SET", "STATEMENT") {
		s = s[s.find("FOR")+1:]
	}
	return s
}

func (s statement) starts(keywords ...string) bool {
	return len(s) >= len(keywords) && slices.EqualFunc(s[:len(keywords)], keywords, token.is)
}

// find returns where some keywords stand in a row, or -1.
func (s statement) find(keywords ...string) int {
	for i := range s {
		if s[i:].starts(keywords...) {
			return i
		}
	}
	return -1
}

func (s statement) has(keywords ...string) bool { return s.find(keywords...) >= 0 }

// name reads a name such as a or a.b from the start, and says how many tokens it takes.
func (s statement) name(defaultSchema string) (name tableName, length int) {
	switch {
	case len(s) == 0 || !s[0].isName():
		return tableName{}, 0
	case len(s) >= 3 && s[1].is(".") && s[2].isName():
		return tableName{s[0].text, s[2].text}, 3
	}
	return tableName{defaultSchema, s[0].text}, 1
}

// names returns all that may be names of tables.
func (s statement) names(defaultSchema string) (names []tableName) {
	for len(s) > 0 {
		name, length := s.name(defaultSchema)
		if s = s[max(length, 1):]; length > 0 {
			names = append(names, name)
		}
	}
	return names
}

// list reads names in parentheses from the start, and returns what follows too.
func (s statement) list() (names []string, rest statement) {
	end := s.find(")")
	for _, t := range s[:max(end, 0)] {
		if t.isName() {
			names = append(names, t.text)
		}
	}
	return names, s[end+1:]
}

// unloggedRows says how a statement changes rows of the tables that it names, which
// the log then does not have, or returns "".
func (s statement) unloggedRows() (cause string) {
	switch {
	case s.starts("TRUNCATE"):
		return "TRUNCATE"
	case s.starts("DROP", "TABLE"), s.starts("DROP", "TABLES"), s.starts("CREATE", "OR", "REPLACE", "TABLE"):
		return "DROP TABLE"
	case s.starts("RENAME", "TABLE"), s.starts("RENAME", "TABLES"):
		return "RENAME TABLE"
	case s.starts("ALTER") && s[:min(len(s), 4)].has("TABLE"):
		return s.alteration()
	case slices.ContainsFunc([]string{"INSERT", "UPDATE", "DELETE", "REPLACE", "WITH", "LOAD"}, func(verb string) bool { return s.starts(verb) }):
		return "a write was logged as a statement, not as rows"
	}
	return ""
}

func (s statement) alteration() (cause string) {
	for _, verb := range []string{"TRUNCATE", "DROP", "EXCHANGE", "CONVERT", "DISCARD", "IMPORT"} {
		for _, object := range []string{"PARTITION", "TABLESPACE", "TABLE"} {
			if s.has(verb, object) {
				return "ALTER TABLE " + verb + " " + object
			}
		}
	}
	for i := range s {
		if rest := s[i:]; rest.starts("RENAME") && !rest.starts("RENAME", "COLUMN") && !rest.starts("RENAME", "INDEX") && !rest.starts("RENAME", "KEY") {
			return "RENAME TABLE"
		}
	}
	if s.has("IGNORE", "TABLE") { // drops the rows that a new unique index does not allow
		return "ALTER IGNORE TABLE"
	}
	return ""
}

// A reference is a foreign key, with what it does to its rows when the parent's change.
type reference struct {
	columns       []string
	parent        tableName
	parentColumns []string
	// deletes and clears are for a parent's delete, follows for its update.
	deletes, clears, follows bool
}

// references reads the foreign keys of a SHOW CREATE TABLE.
func (s statement) references(schema string) (all []reference) {
	for at := s.find("FOREIGN", "KEY"); at >= 0; at = s.find("FOREIGN", "KEY") {
		var r reference
		if r.columns, s = s[at+2:].list(); !s.starts("REFERENCES") {
			continue
		}
		var length int
		r.parent, length = s[1:].name(schema)
		r.parentColumns, s = s[1+length:].list()
		rules := s
		if end := s.find(","); end >= 0 {
			rules = s[:end]
		}
		r.deletes, r.clears = rules.has("ON", "DELETE", "CASCADE"), rules.has("ON", "DELETE", "SET")
		r.follows = rules.has("ON", "UPDATE", "CASCADE") || rules.has("ON", "UPDATE", "SET")
		all = append(all, r)
	}
	return all
}
