package e2e

import (
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// pasteIntoShell runs a command line as a user would, and returns its output.
func pasteIntoShell(t *testing.T, line string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	out, err := exec.CommandContext(ctx, "bash", "-o", "pipefail", "-ec", line).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", line, err, out)
	}
	return string(out)
}

func TestDemoLinesWorkAsPrinted(t *testing.T) {
	t.Parallel()
	adminAddr, tmp := testbed.FreeAddr(t), t.TempDir()
	demo := testbed.StartChecked(t, localserver.Spec{
		Program: testbed.Binary(t),
		Args: []string{
			"demo", "--redis", testbed.FreeAddr(t), "--admin", adminAddr,
			"--memcached", testbed.FreeAddr(t), "--etcd", testbed.FreeAddr(t),
		},
		// The settings of some other etcd must not reach the demo's.
		Env:   []string{"TMPDIR=" + tmp, "GORACE=atexit_sleep_ms=0", "ETCD_NAME=other", "ETCD_CONFIG_FILE=" + tmp + "/missing.yaml"},
		Ready: localserver.ServesOK("http://" + adminAddr + "/readyz"),
	})
	demo.AwaitLogged("Ctrl-C")

	var output strings.Builder
	for _, line := range regexp.MustCompile(`(?m)^    (\S.*)$`).FindAllStringSubmatch(demo.Log(), -1) {
		// A shorter benchmark proves as much.
		output.WriteString(pasteIntoShell(t, strings.Replace(line[1], "-n 100000", "-n 1000", 1)))
	}
	for _, want := range []string{
		"the servers evened out", "a1 out, a2 out", "The pool healed", " 0 missed", " 0 were stale",
		"of keys move", "Routing revision", `"demo:viral"`,
		"OK\nhello\n", "GET: ", "requests per second", "VALUE greeting 0 5\r\nhello", "routing_revision", "cacheproxy_server_requests_total",
	} {
		if !strings.Contains(output.String(), want) {
			t.Errorf("the pasted lines did not print %q:\n%s", want, &output)
		}
	}
	testbed.Eventually(t, "the server that etcdctl added to be in use", func() bool {
		return strings.Contains(pasteIntoShell(t, "curl -s "+adminAddr+"/metrics"), `server="redis-4"`)
	})

	demo.Signal(os.Interrupt)
	if err := demo.Wait(testbed.Patience); err != nil {
		t.Errorf("after Ctrl-C: %v", err)
	}
	if left, _ := os.ReadDir(tmp); len(left) > 0 {
		t.Errorf("the demo left files behind: %v", left)
	}
}

func TestDemoViralTakesOnlyLoopbackAddresses(t *testing.T) {
	t.Parallel()
	own := testbed.FreeAddr(t)
	// Even if it were let through, the wildcard would lead to this test's own port.
	wildcard := strings.Replace(own, "127.0.0.1", "0.0.0.0", 1)
	for _, addrs := range [][2]string{{wildcard, own}, {own, wildcard}} {
		out, err := exec.CommandContext(t.Context(), testbed.Binary(t), "demo", "viral", "--redis", addrs[0], "--admin", addrs[1]).CombinedOutput()
		if err == nil || !strings.Contains(string(out), "not a loopback address") {
			t.Errorf("%v: got %v and %q, want a refusal", addrs, err, out)
		}
	}
}

func TestDemoZoneTakesOnlyADemo(t *testing.T) {
	t.Parallel()
	etcd := testbed.Etcd(t)
	runCLI(t, "", "demo", "zone", "--etcd", etcd.Addr).want(1, "that etcd is not a demo's")
	// Even if it were let through, the wildcard would lead to this test's own etcd.
	runCLI(t, "", "demo", "zone", "--etcd", strings.Replace(etcd.Addr, "127.0.0.1", "0.0.0.0", 1)).want(1, "not a loopback address")
}

func TestDemoNamesWhatStopsIt(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", testbed.FreeAddr(t))
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()

	for _, test := range []struct{ path, etcd, want string }{
		{t.TempDir(), testbed.FreeAddr(t), "apt-get install redis-server"},
		{t.TempDir(), testbed.FreeAddr(t), "apt-get install etcd-server"},
		{os.Getenv("PATH"), taken.Addr().String(), "--etcd"},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
		cmd := exec.CommandContext(ctx, testbed.Binary(t), "demo", "--etcd", test.etcd,
			"--redis", testbed.FreeAddr(t), "--memcached", testbed.FreeAddr(t), "--admin", testbed.FreeAddr(t))
		cmd.Env = append(cmd.Environ(), "PATH="+test.path, "GORACE=atexit_sleep_ms=0")
		out, err := cmd.CombinedOutput()
		cancel()
		var exit *exec.ExitError
		if !errors.As(err, &exit) || exit.ExitCode() != 1 || !strings.Contains(string(out), test.want) {
			t.Errorf("got %v and %q, want status 1 and a mention of %q", err, out, test.want)
		}
	}
}
