package e2e

import (
	"cmp"
	"errors"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo"
	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// quickStart returns the lines of the code blocks in the README's section that
// starts the demo.
func quickStart(t *testing.T) (lines []string) {
	readme, err := os.ReadFile("../README.md")
	if err != nil {
		t.Fatal(err)
	}
	for section := range strings.SplitSeq(string(readme), "\n## ") {
		if !strings.Contains(section, "\nmake demo") {
			continue
		}
		for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)\n```").FindAllStringSubmatch(section, -1) {
			lines = append(lines, strings.Split(strings.ReplaceAll(block[1], "\\\n", ""), "\n")...)
		}
		return lines
	}
	t.Fatal("no section of the README runs make demo")
	return nil
}

// A line may end in "# prints TEXT", which its output must then contain.
func TestReadmeQuickStart(t *testing.T) {
	t.Parallel()
	// A stand-in for the checkout, in which the program is built already.
	dir := t.TempDir()
	root, err := filepath.Abs("..")
	err = errors.Join(err, os.Mkdir(dir+"/bin", 0o700), os.Symlink(testbed.Binary(t), dir+"/bin/cacheproxy"))
	for _, name := range []string{"Makefile", "scripts", "configs"} {
		err = errors.Join(err, os.Symlink(filepath.Join(root, name), filepath.Join(dir, name)))
	}
	if err != nil {
		t.Fatal(err)
	}

	// Only the port numbers change, so that the test can run beside a real demo.
	var flags string
	var swaps []string
	for flag, usual := range map[string]string{"redis": demo.Defaults.Redis, "memcached": demo.Defaults.Memcached, "admin": demo.Defaults.Admin, "etcd": demo.Defaults.Etcd} {
		own := testbed.FreeAddr(t)
		_, from, _ := net.SplitHostPort(usual)
		_, to, _ := net.SplitHostPort(own)
		flags, swaps = flags+" --"+flag+" "+own, append(swaps, from, to)
	}
	ownPorts := strings.NewReplacer(swaps...)

	checked := 0
	for _, line := range quickStart(t) {
		command, comment, _ := strings.Cut(line, " # ")
		command = strings.TrimSpace(command)
		switch {
		case command == "make demo":
			running := testbed.StartChecked(t, localserver.Spec{
				// make passes SIGTERM on to the demo, and the deferred call below sends it.
				Program: "make", Args: []string{"-C", dir, "--old-file=build", "demo", "ARGS=" + flags},
				Env:   []string{"TMPDIR=" + t.TempDir(), "GORACE=atexit_sleep_ms=0", "MAKEFLAGS="},
				Ready: localserver.ServesOK(ownPorts.Replace("http://" + demo.Defaults.Admin + "/readyz")),
			})
			defer func() {
				running.Signal(syscall.SIGTERM)
				_ = running.Wait(testbed.Patience)
			}()
			running.AwaitLogged("Ctrl-C")
		case strings.HasPrefix(command, "make "):
			// Such as make test, which would run this test again.
			pasteIntoShell(t, "cd '"+dir+"' && "+command+" --dry-run")
		default:
			output := pasteIntoShell(t, "cd '"+dir+"'; export GORACE=atexit_sleep_ms=0; "+ownPorts.Replace(cmp.Or(command, ":")))
			if want, promised := strings.CutPrefix(comment, "prints "); promised {
				if checked++; !strings.Contains(output, want) {
					t.Errorf("%s\nprinted %q, want %q in it", command, output, want)
				}
			}
		}
	}
	if checked == 0 {
		t.Error(`no line of the quick start ends in "# prints TEXT"`)
	}
}
