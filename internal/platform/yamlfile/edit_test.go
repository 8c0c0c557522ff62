package yamlfile

import (
	"strings"
	"testing"
)

func TestSetInEachChangesOnlyWhatItMust(t *testing.T) {
	for _, test := range []struct{ name, in, want string }{
		{
			"block and flow",
			"# top\n\nlist:\n    -   n: é:1   # one\n        more: [x]\n\n    - {n: é:2, k: 'old'}  # two\n",
			"# top\n\nlist:\n    -   n: é:1   # one\n        k: \"1\"\n        more: [x]\n\n    - {n: é:2, k: \"2\"}  # two\n",
		},
		{"one line", "list: [{n: a}, {k: 7, n: b}]", `list: [{n: a, k: "1"}, {k: "2", n: b}]`},
		{"a value that is right", "list: [{k: 1}, {k: 3}]\r\n", "list: [{k: 1}, {k: \"2\"}]\n"},
		{
			"JSON",
			"{\"list\": [\n  {\n    \"n\": 1\n  },\n  {\"n\": \"b\"}\n]}",
			"{\"list\": [\n  {\n    \"n\": 1,\n    \"k\": \"1\"\n  },\n  {\"n\": \"b\", \"k\": \"2\"}\n]}",
		},
		{"a folded value", "list:\n- k: >\n    a\n    b\n- n: b # c\n", "list:\n  - k: \"1\"\n  - n: b # c\n    k: \"2\"\n"},
		{"a shared list", "list: &l\n- n: a\n- n: b\nother: *l\n", "list:\n  - n: a\n    k: \"1\"\n  - n: b\n    k: \"2\"\nother:\n  - n: a\n  - n: b\n"},
	} {
		got, err := SetInEach([]byte(test.in), []string{"list"}, "k", []string{"1", "2"})
		if err != nil || string(got) != test.want {
			t.Errorf("%s: got %v and\n%s\nwant\n%s", test.name, err, got, test.want)
		}
	}
}

func TestReadGivesPlainUTF8(t *testing.T) {
	for _, in := range []string{"a: é", "\uFEFFa: é", "\xff\xfea\x00:\x00 \x00\xe9\x00", "\xfe\xff\x00a\x00:\x00 \x00\xe9"} {
		if got, err := Read(strings.NewReader(in)); err != nil || string(got) != "a: é" {
			t.Errorf("%q reads as %q, %v", in, got, err)
		}
	}
}
