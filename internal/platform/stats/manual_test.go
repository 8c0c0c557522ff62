package stats_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// Each package declares its own metrics, so only the source has them all.
func TestManualListsEveryMetric(t *testing.T) {
	declaration := regexp.MustCompile(`stats\.(Counter|Gauge|Durations)\("(\w+)", "((?:[^"\\]|\\.)*)"(?:, )?(.*)\)`)
	kinds := map[string]string{"Counter": "counter", "Gauge": "gauge", "Durations": "histogram"}
	var rows []string
	err := filepath.WalkDir("../..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		source, err := os.ReadFile(path)
		for _, m := range declaration.FindAllStringSubmatch(string(source), -1) {
			help, labels := strings.ReplaceAll(m[3], `\"`, "`"), strings.ReplaceAll(m[4], `"`, "`")
			rows = append(rows, fmt.Sprintf("| `%s` | %s | %s | %s |\n", m[2], kinds[m[1]], labels, help))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	slices.Sort(rows)
	table := "\n| Name | Type | Labels | Meaning |\n|---|---|---|---|\n" + strings.Join(rows, "") + "\n"
	testbed.RequireGenerated(t, "../../../docs/metrics.md", "metrics", table)
}
