package yamlfile

import (
	"fmt"
	"strings"
	"testing"
)

func TestRefusals(t *testing.T) {
	bomb := "a0: &a0 x\n"
	for i := range 9 {
		bomb += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 9))
	}
	for document, want := range map[string]string{
		bomb:                           "too many values",
		strings.Repeat("#", MaxSize+1): "larger than",
		"\nsize: 1,5MiB":               "line 2: size: \"1,5MiB\" is not a size",
		"\n\nsize: *gone\n#\n":         "line 3: not valid YAML",
		"{\n\t\"Size\": 1\n}":          `line 2: unknown key "Size"; the nearest valid key is "size"`,
	} {
		var out struct {
			Size int `yaml:"size" unit:"bytes"`
		}
		if _, err := Decode([]byte(document), &out); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
