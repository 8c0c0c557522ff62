// Package terminal prints tables, JSON and other people's text so that none of
// it can act on a terminal.
package terminal

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/term"
)

// Size returns the columns and rows of w, and whether it is a terminal at all.
// One that does not know its size gets the usual.
func Size(w io.Writer) (columns, rows int, isTerminal bool) {
	file, isFile := w.(*os.File)
	if !isFile {
		return 0, 0, false
	}
	columns, rows, err := term.GetSize(int(file.Fd()))
	return cmp.Or(columns, 80), cmp.Or(rows, 24), err == nil
}

// Is reports whether w is a terminal.
func Is(w io.Writer) bool {
	_, _, isTerminal := Size(w)
	return isTerminal
}

// Key returns a key as it is if that is plain to read, and else quoted. No two
// keys come out alike.
func Key(key []byte) string {
	text := string(key)
	if quoted := strconv.Quote(text); text == "" || quoted[1:len(quoted)-1] != text || strings.Contains(text, " ") {
		return quoted
	}
	return text
}

// Line replaces whatever is not printable with its backslash escape.
func Line(text string) string {
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsPrint(r) && r != utf8.RuneError {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.Quote(text[:size]), `"`))
		}
		text = text[size:]
	}
	return out.String()
}

// Text is Line for each line of text. A tab becomes spaces.
func Text(text string) string {
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\t", "    ", "\uFEFF", "").Replace(text), "\n")
	for i := range lines {
		lines[i] = Line(lines[i])
	}
	return strings.Join(lines, "\n")
}

// Table aligns rows in columns.
func Table(rows [][]string) string {
	var out strings.Builder
	columns := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i := range row {
			cells[i] = Line(row[i])
		}
		fmt.Fprintln(columns, strings.Join(cells, "\t"))
	}
	columns.Flush()
	return padding.ReplaceAllString(out.String(), "")
}

// WithoutBlank removes the column with a heading, if each of its cells is a dash.
func WithoutBlank(rows [][]string, heading string) [][]string {
	column := slices.Index(rows[0], heading)
	if slices.ContainsFunc(rows[1:], func(row []string) bool { return row[column] != "-" }) {
		return rows
	}
	for i := range rows {
		rows[i] = slices.Delete(rows[i], column, column+1)
	}
	return rows
}

var padding = regexp.MustCompile(`(?m) +$`)

// Percent formats a share, and rounds nothing but zero to zero.
func Percent(share float64) string {
	if share > 0 && share < 0.0005 {
		return "<0.1%"
	}
	return fmt.Sprintf("%.1f%%", 100*share)
}

// JSON writes a value and a line break. With no indent it takes one line.
func JSON[T any](w io.Writer, value T, indent string) error {
	var encoded, out strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	// JSON itself lets through DEL, the C1 controls and changes of direction.
	for _, r := range encoded.String() {
		if r == '\n' || unicode.IsPrint(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	_, err := io.WriteString(w, out.String())
	return err
}
