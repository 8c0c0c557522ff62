package testbed

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

// An Invalidator is a running `cacheproxy invalidator`, checked as a Proxy is.
type Invalidator struct {
	*Server
	Admin string
}

// StartInvalidator runs one with a file that lacks only admin, and waits for /healthz.
func StartInvalidator(t testing.TB, config string, env ...string) *Invalidator {
	t.Helper()
	admin, path := FreeAddr(t), filepath.Join(t.TempDir(), "invalidator.yaml")
	must(t, os.WriteFile(path, []byte("admin: "+admin+"\n"+config), 0o600))
	return &Invalidator{Admin: admin, Server: StartChecked(t, localserver.Spec{
		Program: Binary(t), Args: []string{"invalidator", "--config", path}, Env: env,
		Addr: admin, Ready: localserver.ServesOK("http://" + admin + "/healthz"),
	})}
}

// AwaitReady waits until /readyz succeeds.
func (i *Invalidator) AwaitReady() { i.t.Helper(); i.awaitReadiness(http.StatusOK, "ok") }

// AwaitUnready waits until /readyz fails with the text.
func (i *Invalidator) AwaitUnready(text string) {
	i.t.Helper()
	i.awaitReadiness(http.StatusServiceUnavailable, text)
}

func (i *Invalidator) awaitReadiness(want int, text string) {
	i.t.Helper()
	last, done := "", false
	defer func() {
		if !done {
			i.t.Log("/readyz last said: " + last)
		}
	}()
	Eventually(i.t, "/readyz to say "+text, func() bool {
		var code int
		code, last = get(i.t, i.Admin, "/readyz")
		done = code == want && strings.Contains(last, text)
		return done
	})
}

// Metric is as for a Proxy, with no need for the name's prefix.
func (i *Invalidator) Metric(name string, labels ...string) float64 {
	i.t.Helper()
	return metric(i.t, i.Admin, "cacheproxy_invalidator_"+name, labels...)
}
