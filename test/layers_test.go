package e2e

import (
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/cacheproxy/cacheproxy/"

// layers has package client and the folders of internal/, from the top. A package may import its own
// folder and those of later rows, but no other folder of its own row.
var layers = [][]string{
	{"cli", "client"},
	{"daemon", "invalidator"},
	{"proxy", "fleet", "hotkey", "failover", "reshard", "replica", "namespace"},
	{"feature"},
	{"stage"},
	{"pool"},
	{"plan", "config"},
	{"routing"},
	{"protocol"},
	{"platform"},
}

// folderOf returns a package's folder in internal/ and that folder's row, or -1.
func folderOf(path string) (string, int) {
	folder, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(path, module), "internal/"), "/")
	return folder, slices.IndexFunc(layers, func(row []string) bool { return slices.Contains(row, folder) })
}

// goList returns the words of each line that go list prints.
func goList(t *testing.T, args ...string) (lines [][]string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil || len(out) == 0 {
		t.Fatalf("go list %v printed %q: %v", args, out, err)
	}
	for line := range strings.Lines(string(out)) {
		lines = append(lines, strings.Fields(line))
	}
	return lines
}

func TestImportsPointDown(t *testing.T) {
	t.Parallel()
	for _, line := range goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"internal/...", module+"client") {
		folder, row := folderOf(line[0])
		if row < 0 {
			t.Errorf("internal/%s has no row in layers", folder)
			continue
		}
		for _, path := range line[1:] {
			if other, otherRow := folderOf(path); strings.HasPrefix(path, module) && other != folder && otherRow <= row {
				t.Errorf("%s imports %s, which is not below it", strings.TrimPrefix(line[0], module), strings.TrimPrefix(path, module))
			}
		}
	}
}

func TestBinaryLinksNoServerAndNoTestCode(t *testing.T) {
	t.Parallel()
	for _, line := range goList(t, "-deps", module+"cmd/cacheproxy") {
		if path := line[0]; path == "testing" || strings.HasPrefix(path, "go.etcd.io/etcd/server/") || strings.HasPrefix(path, module+"test") {
			t.Errorf("the binary links %s", path)
		}
	}
}

// scripts/test-library.sh checks the same from a module of its own.
func TestLibraryLinksOnlyWhatAMemberNeeds(t *testing.T) {
	t.Parallel()
	unwanted := regexp.MustCompile(`spf13|tableflip|jackc|go-mysql|go-redis|gomemcache|etcd/server|^testing$|` +
		`^` + module + `(test|internal/(cli|invalidator|daemon$|daemon/(admin|handover)|platform/resident))`)
	for _, line := range goList(t, "-deps", module+"client") {
		if unwanted.MatchString(line[0]) {
			t.Errorf("package client links %s", line[0])
		}
	}
}
