package terminal

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode"
)

// Escapes, a C1 control, a change of direction, and what would break a row.
const hostile = "a\x1b[2J\x07\u009b31m\u202e\x7f\t\r\nb"

func TestNothingActsOnATerminal(t *testing.T) {
	var encoded strings.Builder
	if err := JSON(&encoded, hostile+"\U000e0001", ""); err != nil {
		t.Fatal(err)
	}
	for name, test := range map[string]struct {
		out   string
		lines int
	}{
		"Key": {Key([]byte(hostile + "\xff")), 0}, "Line": {Line(hostile + "\xff"), 0}, "Text": {Text(hostile + "\xff"), 1},
		"Table": {Table([][]string{{hostile, hostile}}), 1}, "JSON": {encoded.String(), 1},
	} {
		unsafe := func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) || r == unicode.ReplacementChar }
		if strings.ContainsFunc(test.out, unsafe) || strings.Count(test.out, "\n") != test.lines {
			t.Errorf("%s gave %q", name, test.out)
		}
	}
	var decoded string
	if err := json.Unmarshal([]byte(encoded.String()), &decoded); err != nil || decoded != hostile+"\U000e0001" {
		t.Errorf("the JSON reads back as %q, %v", decoded, err)
	}
}

func TestKeysAreQuotedOnlyWhenUnclear(t *testing.T) {
	for key, want := range map[string]string{
		"user:1": `user:1`, "naïve": `naïve`, "": `""`, "a b": `"a b"`, "a\n": `"a\n"`, `a\n`: `"a\\n"`, `"a"`: `"\"a\""`, "\xff": `"\xff"`,
	} {
		if got := Key([]byte(key)); got != want {
			t.Errorf("%q came out as %s, want %s", key, got, want)
		}
	}
}

func TestTableAlignsRowsThatEndEmpty(t *testing.T) {
	got := Table([][]string{{"A", "BBB", "C"}, {"aa", "b", ""}, {"a", "b", "c"}})
	if want := "A   BBB  C\naa  b\na   b    c\n"; got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}
