package e2e

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// checkoutFiles maps the path of each file under the roots that matches to its text.
func checkoutFiles(t *testing.T, match string, roots ...string) map[string]string {
	t.Helper()
	files, wanted := map[string]string{}, regexp.MustCompile(match)
	for _, root := range roots {
		err := filepath.WalkDir(filepath.Join("..", root), func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() || !wanted.MatchString(path) {
				return err
			}
			text, err := os.ReadFile(path)
			files[path] = string(text)
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	if len(files) == 0 {
		t.Fatalf("nothing in %v matches %s", roots, match)
	}
	return files
}

func manualPages(t *testing.T) map[string]string {
	t.Helper()
	return checkoutFiles(t, `\.md$`, "README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs")
}

// A process file is checked as a reader would use it: with the routing document above it
// on its page, or else with that of Getting started.
func TestManualExamplesPassCheck(t *testing.T) {
	t.Parallel()
	pages, blocks := manualPages(t), regexp.MustCompile("(?s)```ya?ml\n(.*?)```")
	isRouting := func(block []string) bool { return strings.Contains("\n"+block[1], "\npools:") }
	first := blocks.FindAllStringSubmatch(pages["../docs/getting-started.md"], -1)
	usual := slices.IndexFunc(first, isRouting)
	if usual < 0 {
		t.Fatal("Getting started has no routing document")
	}
	dir := t.TempDir()
	write := func(name, text string) {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for path, page := range pages {
		write("routing.yaml", first[usual][1])
		for _, block := range blocks.FindAllStringSubmatch(page, -1) {
			if strings.Contains("\n"+block[1], "\nsource:") {
				continue // the invalidator's own tests load these
			}
			write("example.yaml", block[1])
			args := []string{"check", "--config", "example.yaml", "routing.yaml"}
			if isRouting(block) {
				write("routing.yaml", block[1])
				args = []string{"check", "example.yaml"}
			}
			check := exec.CommandContext(t.Context(), testbed.Binary(t), args...)
			check.Dir, check.Env = dir, append(os.Environ(), "GORACE=atexit_sleep_ms=0")
			if output, err := check.CombinedOutput(); err != nil {
				t.Errorf("%s: %v: %s\n%s", path, err, output, block[1])
			}
		}
	}
}

func TestManualLinksResolve(t *testing.T) {
	t.Parallel()
	pages, anchors := manualPages(t), map[string]bool{}
	code, heading := regexp.MustCompile("(?s)```.*?```"), regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation := regexp.MustCompile(`[^\w -]`)
	for path, page := range pages {
		pages[path] = code.ReplaceAllString(page, "")
		for _, title := range heading.FindAllStringSubmatch(pages[path], -1) {
			anchors[path+"#"+strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-")] = true
		}
	}
	follow := func(from, target, anchor string) {
		if _, err := os.Stat(target); err != nil || anchor != "" && !anchors[target+anchor] {
			t.Errorf("%s links to %s%s, which does not exist", from, target, anchor)
		}
	}

	relative := regexp.MustCompile(`\]\(([^):#]*)(#[^)]*)?\)`)
	for path, page := range pages {
		for _, link := range relative.FindAllStringSubmatch(page, -1) {
			target := path
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			follow(path, target, link[2])
		}
		if name := strings.TrimPrefix(path, "../"); name != "README.md" && !strings.Contains(pages["../README.md"], "("+name+")") {
			t.Errorf("the README does not list %s", name)
		}
	}
	mention := regexp.MustCompile(`(docs/[\w-]+\.md)(#[\w-]+)?`)
	for path, text := range checkoutFiles(t, "", "cmd", "configs", "deploy", "internal", "scripts", "Makefile") {
		for _, link := range mention.FindAllStringSubmatch(text, -1) {
			follow(path, "../"+link[1], link[2])
		}
	}
}

// The page quotes a telling part of each error, with … for what varies.
func TestManualListsClientErrors(t *testing.T) {
	t.Parallel()
	var quotes []string
	span := regexp.MustCompile("`([^`]+)`")
	for line := range strings.Lines(manualPages(t)["../docs/errors.md"]) {
		if cells := strings.Split(line, " | "); len(cells) == 2 {
			for _, quote := range span.FindAllStringSubmatch(cells[0], -1) {
				quotes = append(quotes, strings.Split(quote[1], " … ")...)
			}
		}
	}
	literals, errorTexts := stringsInSource(t)
	for _, quote := range quotes {
		if !slices.ContainsFunc(literals, func(literal string) bool { return strings.Contains(literal, quote) }) {
			t.Errorf("docs/errors.md quotes %q, which is not in the source", quote)
		}
	}
	// A single word would match errors that it does not describe.
	quotes = slices.DeleteFunc(quotes, func(quote string) bool { return !strings.Contains(quote, " ") })
	// These two only pass between parts of the proxy.
	quotes = append(quotes, "the request has already run", "the request was withdrawn")
	for text, path := range errorTexts {
		if !slices.ContainsFunc(quotes, func(quote string) bool { return strings.Contains(text, quote) }) {
			t.Errorf("docs/errors.md lacks %q, from %s", text, path)
		}
	}
	if len(errorTexts) < 60 {
		t.Errorf("found only %d errors in the source", len(errorTexts))
	}
}

// stringsInSource returns the product's strings, and where those that are errors for
// clients stand. It knows an error by its code, or by the pool.Error that holds it.
func stringsInSource(t *testing.T) (literals []string, errorTexts map[string]string) {
	t.Helper()
	coded := regexp.MustCompile(`^-?(ERR|ERROR|CLIENT_ERROR|SERVER_ERROR|CROSSSLOT|EXECABORT|NOAUTH|NOPERM|NOPROTO|WRONGPASS) +\S`)
	worded := regexp.MustCompile(`[a-z]`)
	errorTexts = map[string]string{}
	for path, source := range checkoutFiles(t, `\.go$`, "internal") {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, source, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		ast.PreorderStack(file, nil, func(node ast.Node, parents []ast.Node) bool {
			if text, ok := spelledOut(node); ok {
				literals = append(literals, text)
				isError := coded.MatchString(text) || isErrorMessage(parents[len(parents)-1])
				if isError && worded.MatchString(text) && !slices.ContainsFunc(parents, isComparison) {
					errorTexts[text] = path
				}
				return false
			}
			return true
		})
	}
	return literals, errorTexts
}

// spelledOut is the text of a string literal or of a sum with one, with … for the other terms.
func spelledOut(node ast.Node) (text string, ok bool) {
	switch node := node.(type) {
	case *ast.BasicLit:
		text, err := strconv.Unquote(node.Value)
		return text, err == nil
	case *ast.BinaryExpr:
		if node.Op == token.ADD {
			left, hasLeft := spelledOut(node.X)
			right, hasRight := spelledOut(node.Y)
			return left + right, hasLeft || hasRight
		}
	}
	return "…", false
}

func isErrorMessage(parent ast.Node) bool {
	field, ok := parent.(*ast.KeyValueExpr)
	return ok && types.ExprString(field.Key) == "Message" || calls(parent, `\.failure$`)
}

// isComparison reports whether the strings in a node are a server's words, which the proxy looks for.
func isComparison(node ast.Node) bool {
	if operation, ok := node.(*ast.BinaryExpr); ok {
		return operation.Op == token.EQL || operation.Op == token.NEQ
	}
	return calls(node, `(^|\.)([hH]as|[iI]s|Contains|Equal)\w*$`)
}

func calls(node ast.Node, function string) bool {
	call, ok := node.(*ast.CallExpr)
	return ok && regexp.MustCompile(function).MatchString(types.ExprString(call.Fun))
}
