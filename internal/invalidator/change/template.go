package change

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// A Template makes a key of a row: text, with ${column} or ${column|filter} for a
// value and $$ for a dollar sign.
type Template struct {
	parts []part
	tail  string
}

// A part is some text and the value that follows it.
type part struct {
	text   string
	column int // in Table.Columns
	filter func(key, value []byte) []byte
}

var filters = map[string]func(key, value []byte) []byte{
	"":      func(key, value []byte) []byte { return append(key, value...) },
	"lower": func(key, value []byte) []byte { return append(key, bytes.ToLower(value)...) },
	"hex":   hex.AppendEncode,
}

// A Table says which keys depend on the rows of one table.
type Table struct {
	Schema, Name string
	Templates    []Template
	Columns      []string // those that the templates name
	// Namespace, unless empty, is the key whose delete invalidates all of the table's.
	Namespace      string
	IgnoreCascades bool
}

func (t *Table) String() string { return t.Schema + "." + t.Name }

// AddTemplate parses one more template.
func (t *Table) AddTemplate(text string) error {
	if text == "" {
		return errors.New("a key cannot be empty")
	}
	var template Template
	for {
		before, rest, found := strings.Cut(text, "$")
		template.tail += before
		switch {
		case !found:
			t.Templates = append(t.Templates, template)
			return nil
		case strings.HasPrefix(rest, "$"):
			template.tail, text = template.tail+"$", rest[1:]
			continue
		case !strings.HasPrefix(rest, "{"):
			return errors.New("write ${column} for a column, or $$ for a dollar sign")
		}
		inside, after, closed := strings.Cut(rest[1:], "}")
		name, filter, _ := strings.Cut(inside, "|")
		name, filter = strings.TrimSpace(name), strings.ToLower(strings.TrimSpace(filter))
		switch {
		case !closed:
			return errors.New("a ${ has no closing }")
		case name == "":
			return errors.New("a ${} names no column")
		case filters[filter] == nil:
			return fmt.Errorf("%.40q is no filter; there are lower and hex", filter)
		case !slices.Contains(t.Columns, name):
			t.Columns = append(t.Columns, name)
		}
		template.parts = append(template.parts, part{template.tail, slices.Index(t.Columns, name), filters[filter]})
		template.tail, text = "", after
	}
}

// Constant returns the key of a template that names no column.
func (t Template) Constant() (key string, ok bool) { return t.tail, len(t.parts) == 0 }

// Prefix is what all of the template's keys start with.
func (t Template) Prefix() string {
	if len(t.parts) == 0 {
		return t.tail
	}
	return t.parts[0].text
}

// A Row has a value for each of Table.Columns, and nil for NULL.
type Row [][]byte

// Key returns nil if the template names a column that is NULL.
func (t Template) Key(row Row) []byte {
	size := len(t.tail)
	for _, p := range t.parts {
		if row[p.column] == nil {
			return nil
		}
		size += len(p.text) + len(row[p.column])
	}
	key := make([]byte, 0, size)
	for _, p := range t.parts {
		key = p.filter(append(key, p.text...), row[p.column])
	}
	return append(key, t.tail...)
}

// AppendKeys adds the keys of the images of one row, such as before and after an
// update. A key that they share is added once.
func (t *Table) AppendKeys(keys [][]byte, images ...Row) [][]byte {
	for _, template := range t.Templates {
		var last []byte
		for _, row := range images {
			if key := template.Key(row); len(key) > 0 && !bytes.Equal(key, last) {
				keys, last = append(keys, key), key
			}
		}
	}
	return keys
}
