package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A cliRun is one finished run of the binary.
type cliRun struct {
	t              *testing.T
	args           []string
	stdout, stderr string
	code           int
}

func runCLI(t *testing.T, stdin string, args ...string) cliRun {
	t.Helper()
	program := testbed.Binary(t)
	ctx, cancel := context.WithTimeout(t.Context(), 2*testbed.Patience)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(cmd.Environ(), "GORACE=atexit_sleep_ms=0")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return cliRun{t, args, stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// want requires an exit code, and each of the texts in the output.
func (r cliRun) want(code int, texts ...string) cliRun {
	r.t.Helper()
	output := r.stdout + r.stderr
	if r.code != code {
		r.t.Fatalf("%q exited %d, want %d:\n%s", r.args, r.code, code, output)
	}
	for _, text := range texts {
		if !strings.Contains(output, text) {
			r.t.Fatalf("%q did not print %q:\n%s", r.args, text, output)
		}
	}
	return r
}

func printedJSON[T any](r cliRun) (value T) {
	r.t.Helper()
	if err := json.Unmarshal([]byte(r.stdout), &value); err != nil {
		r.t.Fatalf("%q: %v in:\n%s%s", r.args, err, r.stdout, r.stderr)
	}
	return value
}

func tempDocument(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "document.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

const sampleRouting = "../configs/routing.yaml"

func TestCLICheck(t *testing.T) {
	t.Parallel()
	runCLI(t, "", "check", "--config", "../configs/standalone.yaml").want(0, "standalone.yaml: ok", "routing.yaml: ok", "placement slots")
	runCLI(t, "", "check", "--config", "../configs/cacheproxy.yaml", sampleRouting).want(0)
	runCLI(t, misspeltRouting, "check", "-").want(1, `line 4: pools.main: unknown key "sevrers"; the nearest valid key is "servers"`)
	runCLI(t, testbed.Routing(testbed.RedisPool("mian", "a:1")), "check", "--config", "../configs/cacheproxy.yaml", "-").
		want(1, `cacheproxy.yaml: line `, `listeners[0].pool: the routing document has no pool "main"; the nearest is "mian"`)
	const piped = "routing_file: unused\nlisteners: [{protocol: redis, address: 'unix:unused', pool: main}]"
	runCLI(t, piped, "check", "--config", "/dev/stdin", sampleRouting).want(0)
	runCLI(t, "", "check", filepath.Join(t.TempDir(), "absent")).want(1, "no such file")
}

func TestCLILocate(t *testing.T) {
	t.Parallel()
	document := testbed.Routing(testbed.RedisPool("main", "a:1", "b:1", "c:1").With(`prefixes: {"o:": orders}`),
		testbed.RedisPool("orders").With("cluster: [d:1]", "reshard: swap"))
	table, err := routing.Parse([]byte(document))
	if err != nil {
		t.Fatal(err)
	}
	keys, want := []string{"o:{a}", "a b", "\x1b[2J\xff", "k1", "k2", "k3"}, "o:{a}\tslot 15495\n"
	for _, key := range keys[1:] {
		want += fmt.Sprintf("%s\ts%d\n", key, table.Pool("main").Place([]byte(key)))
	}
	locate := []string{"locate", "--routing", tempDocument(t, document), "--pool"}
	for _, run := range []cliRun{
		runCLI(t, "", append(append(locate, "main"), keys...)...),
		runCLI(t, strings.Join(keys, "\r\n"), append(locate, "main")...),
	} {
		if run.want(0).stdout != want {
			t.Errorf("got %q, want %q", run.stdout, want)
		}
	}
	runCLI(t, "", append(locate, "mian", "k")...).want(1, "main, orders")
}

func TestCLIRebalanceFeedsPlan(t *testing.T) {
	t.Parallel()
	const before = "pools:\n  p:\n    protocol: redis\n    placement: slots\n    servers:\n      - {address: a:1, slots: \"0-16383\"} # old\n"
	balanced := runCLI(t, before+"      - {address: b:1}\n", "rebalance", "-", "--pool", "p").want(0, "8192 of 16384 slots move")
	runCLI(t, balanced.stdout, "plan", "-", "--from", tempDocument(t, before), "--check", "--offline").
		want(6, `+      - {address: a:1, slots: "0-8191"} # old`, "50.0% of keys move", "b:1     0.0%    50.0%")
}

func TestCLIWrongUsageExits2(t *testing.T) {
	t.Parallel()
	unused := testbed.FreeAddr(t)
	for line, want := range map[string]string{
		"staus":                                 "this?\n    status",
		"serve":                                 "needs --config",
		"check":                                 "name a routing document",
		"completion bsh":                        `unknown command "bsh"`,
		"import":                                "one of: mcrouter, twemproxy",
		"locate --routing " + sampleRouting:     "needs --pool, one of main, pages",
		"status --etcd 2379":                    "host:port",
		"rollback x --etcd " + unused:           `"x" is not a revision`,
		"apply - --timeout 1s --etcd " + unused: "needs --wait",
		"history --config x.yml --etcd " + unused: "config etcd",
	} {
		runCLI(t, "", strings.Fields(line)...).want(2, want, "--help")
	}
}

func TestCLIHelpCompletionAndVersion(t *testing.T) {
	t.Parallel()
	commands := regexp.MustCompile(`(?m)^(\w+)\t`).FindAllStringSubmatch(runCLI(t, "", "__complete", "").want(0, "rollback\t").stdout, -1)
	for _, command := range commands {
		if name := command[1]; name != "help" && name != "completion" && name != "version" {
			runCLI(t, "", name, "--help").want(0, "Examples:\n  cacheproxy "+name)
		}
	}
	runCLI(t, "", "__complete", "locate", "--routing", sampleRouting, "--pool", "").want(0, "main\npages\nsessions\n")
	runCLI(t, "", "completion", "bash").want(0, "complete -o default")
	runCLI(t, "", "version").want(0, "cacheproxy version ")
	runCLI(t, "", "schema", "routing").want(0, `"hash_tag"`)
}
