package testbed

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

// A Listener is one listener of a proxy.
type Listener struct {
	Protocol string
	Pool     string
	Addr     string // default: a free port
	Extra    string // further keys, such as "allow: [flush]"
}

// ProxyConfig describes a proxy. Set either Routing or Etcd.
type ProxyConfig struct {
	Routing   string // the content of the routing_file
	Etcd      string // etcd's endpoints, with commas between them
	EtcdExtra string // further keys of the etcd section, such as "on_detach: refuse"
	// Listeners defaults to one for each pool of Routing or, with Etcd, to a
	// Redis listener on the pool "main".
	Listeners []Listener
	Threads   int      // default 2
	Extra     string   // further top-level YAML for the process file
	Env       []string // further environment variables
	OpenFiles int      // the limit on descriptors, if not 0
	Program   string   // default: Binary
	Unready   bool     // wait only for /healthz, not for /readyz
}

// A Proxy is a running `cacheproxy serve`. A race report or panic in its log
// fails the test, and the log is shown when the test fails.
type Proxy struct {
	*Server
	Admin       string // the admin address
	RoutingFile string
	ProcessFile string

	listeners []Listener
}

// StartProxy starts a proxy and waits until it is ready.
func StartProxy(t testing.TB, config ProxyConfig) *Proxy {
	t.Helper()
	dir := t.TempDir()
	p := &Proxy{Admin: FreeAddr(t), RoutingFile: filepath.Join(dir, "routing.yaml"), listeners: listeners(t, config)}
	if config.Etcd == "" {
		writeFile(t, p.RoutingFile, config.Routing)
	}
	p.ProcessFile = filepath.Join(dir, "cacheproxy.yaml")
	writeFile(t, p.ProcessFile, p.processFile(config))

	if config.Program == "" {
		config.Program = Binary(t)
	}
	spec := localserver.Spec{
		Program: config.Program,
		Args:    []string{"serve", "--config", p.ProcessFile},
		Env:     append([]string{"GORACE=atexit_sleep_ms=0"}, config.Env...),
		Ready:   localserver.ServesOK("http://" + p.Admin + "/readyz"),
	}
	if config.Unready {
		spec.Ready = localserver.ServesOK("http://" + p.Admin + "/healthz")
	}
	if config.OpenFiles != 0 {
		script := fmt.Sprintf(`ulimit -n %d && exec "$0" "$@"`, config.OpenFiles)
		spec.Program, spec.Args = "sh", append([]string{"-c", script, spec.Program}, spec.Args...)
	}
	p.Server = StartChecked(t, spec)
	return p
}

var crashReport = regexp.MustCompile(`(?m)WARNING: DATA RACE|^panic: |^fatal error: |http: panic serving`)

// StartChecked is Start for a Go program: a race report or panic in its log
// fails the test, and the log is shown when the test fails.
func StartChecked(t testing.TB, spec localserver.Spec) *Server {
	t.Helper()
	s := Start(t, spec)
	t.Cleanup(func() {
		s.Kill()
		log := s.Log()
		const shown = 16 << 10
		if at := crashReport.FindStringIndex(log); at != nil {
			t.Errorf("process %d crashed or raced:\n%s", s.Pid(), log[at[0]:min(len(log), at[0]+shown)])
		} else if t.Failed() {
			t.Logf("log of process %d:\n%s", s.Pid(), log[max(0, len(log)-shown):])
		}
	})
	return s
}

func listeners(t testing.TB, config ProxyConfig) []Listener {
	t.Helper()
	all := append([]Listener(nil), config.Listeners...)
	if len(all) == 0 {
		var document struct {
			Pools map[string]struct{ Protocol string }
		}
		must(t, yaml.Unmarshal([]byte(config.Routing), &document))
		for name, pool := range document.Pools {
			all = append(all, Listener{Protocol: pool.Protocol, Pool: name})
		}
	}
	if len(all) == 0 {
		all = []Listener{{Protocol: "redis", Pool: "main"}}
	}
	for i := range all {
		if all[i].Addr == "" {
			all[i].Addr = FreeAddr(t)
		}
	}
	return all
}

func (p *Proxy) processFile(config ProxyConfig) string {
	lines := []string{"admin: " + p.Admin, fmt.Sprint("threads: ", cmp.Or(config.Threads, 2))}
	if config.Etcd == "" {
		lines = append(lines, "routing_file: "+filepath.Base(p.RoutingFile))
	} else {
		endpoints := strings.ReplaceAll(config.Etcd, ",", `", "`)
		lines = append(lines, fmt.Sprintf(`etcd: {endpoints: ["%s"], prefix: %s, %s}`, endpoints, Prefix, config.EtcdExtra))
	}
	lines = append(lines, "listeners:")
	for _, l := range p.listeners {
		lines = append(lines, fmt.Sprintf("  - {protocol: %s, address: %q, pool: %q, %s}", l.Protocol, l.Addr, l.Pool, l.Extra))
	}
	return strings.Join(append(lines, config.Extra), "\n") + "\n"
}

// Addr returns the address of the first listener on a pool.
func (p *Proxy) Addr(pool string) string {
	p.t.Helper()
	for _, l := range p.listeners {
		if l.Pool == pool {
			return l.Addr
		}
	}
	p.t.Fatalf("no listener on pool %q", pool)
	return ""
}

// WriteRouting replaces the routing file and does not wait for the proxy.
func (p *Proxy) WriteRouting(document string) {
	p.t.Helper()
	writeFile(p.t, p.RoutingFile, document)
}

// SetRouting replaces the routing file with a different, valid document and
// waits until it is in force.
func (p *Proxy) SetRouting(document string) {
	p.t.Helper()
	before := p.Status().RoutingRevision
	p.WriteRouting(document)
	p.Signal(syscall.SIGHUP)
	Eventually(p.t, "the new routing file to be in force", func() bool {
		status := p.Status()
		return status.RoutingRevision != before && status.Settled
	})
}

// writeFile replaces a file in one step, so a reader never sees half of it.
func writeFile(t testing.TB, path, content string) {
	t.Helper()
	must(t, os.WriteFile(path+".new", []byte(content), 0o600))
	must(t, os.Rename(path+".new", path))
}
