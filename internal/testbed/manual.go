package testbed

import (
	"os"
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
