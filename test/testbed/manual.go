package testbed

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

// RequireGenerated requires that a Markdown file has the given text between the
// comments "begin name" and "end name". With UPDATE_DOCS set, it puts it there.
func RequireGenerated(t testing.TB, path, name, text string) {
	t.Helper()
	page, err := os.ReadFile(path)
	must(t, err)
	begin, end := "<!-- begin "+name+" -->\n", "<!-- end "+name+" -->\n"
	before, rest, _ := strings.Cut(string(page), begin)
	current, after, found := strings.Cut(rest, end)
	switch {
	case !found:
		t.Fatalf("%s has no section %q", path, name)
	case current == text:
	case os.Getenv("UPDATE_DOCS") == "":
		t.Errorf("%s is stale: run make docs", path)
	default:
		must(t, os.WriteFile(path, []byte(before+begin+text+end+after), 0o600))
	}
}

// A CommandRow says what the proxy does with a command, and why.
type CommandRow struct{ Name, Handling, Why string }

// CommandTable writes a Markdown table, in which commands that are handled alike
// share a line.
func CommandTable(rows []CommandRow) string {
	var lines []CommandRow
	names := map[CommandRow][]string{}
	for _, row := range rows {
		line := CommandRow{Handling: row.Handling, Why: row.Why}
		if names[line] == nil {
			lines = append(lines, line)
		}
		names[line] = append(names[line], row.Name)
	}
	order := []string{"routed", "split", "whole pool", "local", "refused"}
	slices.SortStableFunc(lines, func(a, b CommandRow) int {
		return slices.Index(order, a.Handling) - slices.Index(order, b.Handling)
	})
	var table strings.Builder
	table.WriteString("\n| Handling | How and why | Commands |\n|---|---|---|\n")
	for _, line := range lines {
		slices.Sort(names[line])
		fmt.Fprintf(&table, "| %s | %s | `%s` |\n", line.Handling, line.Why, strings.Join(names[line], "`, `"))
	}
	return table.String() + "\n"
}
