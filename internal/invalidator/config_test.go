package invalidator

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

func TestConfigFaultsNameTheirCause(t *testing.T) {
	const source, target = "source: {postgres: {url_env: A}}\n", "target: {protocol: redis, address: 'a:1'}\n"
	table := func(spec string) string { return source + target + "tables: {a.b: " + spec + "}" }
	for text, want := range map[string]string{
		"source: {}\n" + target: "either postgres or mysql",
		"source: {mysql: {url_env: 'mysql://u:hunter2@h/d'}}\n" + target:                  "name of an environment variable",
		"source: {mysql: {url_file: 'mysql://u:hunter2@h/d'}}\n" + target:                 "path of a file",
		source + target + "name: \"a'b\"":                                                 "lower-case letter",
		source + target + "tables: {b: {keys: [a]}}":                                      "with its schema",
		source + "target: {protocol: memcached, address: 'a:1', auth: {password_env: A}}": "needs a username",
		table(`{keys: ["a:$id"]}`):                                                        `line 3: tables."a.b".keys[0]: write ${column}`,
		table(`{keys: ["a:${id"]}`):                                                       "no closing",
		table(`{keys: ["${id|upper}"]}`):                                                  "no filter",
		table(`{keys: ["__cacheproxy:${id}"]}`):                                           "the proxy's own",
		table(`{keys: ["a:${id}"], namespace: "b:"}`):                                     "outside the namespace",
		table(`{keys: ["a:${id}"], namespace: "a:*"}`):                                    "no column or star",
		table(`{keys: [a], ignore_cascades: true}`):                                       "only for mysql",
	} {
		if _, err := Parse([]byte(text), "/"); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s\ngave %v, want %s", text, err, want)
		}
	}
}

func TestManualExamplesLoad(t *testing.T) {
	page, err := os.ReadFile("../../docs/invalidator.md")
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(page, -1)
	if len(examples) == 0 {
		t.Fatal("no examples", err)
	}
	for _, example := range examples {
		if _, err := Parse(example[1], "/"); err != nil {
			t.Errorf("%v:\n%s", err, example[1])
		}
	}
}

func FuzzTemplate(f *testing.F) {
	f.Add("a$$:${ b | lower }${c|HEX}${b}$$")
	f.Add("${")
	f.Fuzz(func(t *testing.T, text string) {
		var table change.Table
		if table.AddTemplate(text) != nil {
			return
		}
		row := make(change.Row, len(table.Columns))
		if keys := table.AppendKeys(nil, row); len(row) > 0 && len(keys) > 0 {
			t.Errorf("NULL gave %q", keys)
		}
		for i := range row {
			row[i] = []byte("V")
		}
		keys := table.AppendKeys(nil, row, row)
		if len(keys) != 1 || !strings.HasPrefix(string(keys[0]), table.Templates[0].Prefix()) {
			t.Fatalf("got %q", keys)
		}
		if text == "a$$:${ b | lower }${c|HEX}${b}$$" && string(keys[0]) != "a$:v56V$" {
			t.Errorf("got %q", keys)
		}
	})
}
