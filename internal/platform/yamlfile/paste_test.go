package yamlfile

import (
	"strings"
	"testing"
)

func TestPastedTextGetsItsCauseNamed(t *testing.T) {
	for document, want := range map[string]string{
		"```yaml\na: {b: c}\n```\n":           "line 1: not valid YAML or JSON: remove the Markdown code fence",
		"a:\n  b:\u00a0c\n  # note\n  d: e\n": "line 2: not valid YAML or JSON: replace the no-break space",
		"a: {b: c\u00a0d}\ne: ]\n":            "line 2: not valid YAML or JSON: did not find",
		"a:\n  “session:”: c\n":               "line 2: curly quotes",
	} {
		var out map[string]map[string]string
		if _, err := Decode([]byte(document), &out); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", document, err, want)
		}
	}
	var out map[string]string
	if _, err := Decode([]byte(`a: "“meant”"`), &out); err != nil || out["a"] != "“meant”" {
		t.Errorf("inside straight quotes: got %q, %v", out, err)
	}
}
