//go:build linux

package main

import (
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

// A peer is a proxy under test. configure writes its files and says how to run
// it, on one thread and listening on loopback only.
type peer struct {
	name      string
	configure func(*lab, site) (localserver.Spec, error)
	manners   manners
	ours      bool
}

var (
	cacheproxy     = ours{}.named("cacheproxy")
	withoutIOURing = ours{process: "io_uring: false"}.named("no io_uring")
	twemproxy      = peer{name: "twemproxy", configure: configureTwemproxy}
	predixy        = peer{name: "Predixy", configure: configurePredixy}
	memcachedProxy = peer{name: "memcached proxy", configure: configureMemcachedProxy}
	direct         = peer{name: "direct"}
)

// proxies lists those at hand for the protocol, cacheproxy first.
func (l *lab) proxies() []peer {
	peers := []peer{cacheproxy, twemproxy}
	if l.predixy != "" && l.protocol.name == "redis" {
		peers = append(peers, predixy)
	}
	if l.memcachedProxy != "" && l.protocol.name == "memcached" {
		peers = append(peers, memcachedProxy)
	}
	for _, path := range l.baselines {
		peers = append(peers, ours{program: path}.named("+"+filepath.Base(path)))
	}
	return peers
}

// each formats every backend, given its number, address, host and port.
func (s site) each(format string) string {
	var all strings.Builder
	for i, addr := range s.backends {
		host, port, _ := net.SplitHostPort(addr)
		fmt.Fprintf(&all, format, i, addr, host, port)
	}
	return all.String()
}

func configureTwemproxy(l *lab, at site) (localserver.Spec, error) {
	program, err := localserver.Find("nutcracker")
	if err != nil {
		// Debian puts it where only root's PATH looks.
		if program, err = localserver.Find("/usr/sbin/nutcracker"); err != nil {
			return localserver.Spec{}, errors.New("twemproxy is missing; install it with: apt-get install nutcracker")
		}
	}
	path, err := at.writeFile("nutcracker.yml", fmt.Sprintf(`main:
  listen: %s
  redis: %t
  hash: fnv1a_64
  distribution: ketama
  timeout: 5000
  servers:
%s`, at.listen, l.protocol.name == "redis", at.each("    - %[2]s:1 s%[1]d\n")))
	host, port, _ := net.SplitHostPort(at.admin)
	return localserver.Spec{
		Program: program,
		Args:    []string{"--conf-file", path, "--stats-addr", host, "--stats-port", port},
		Addr:    at.listen,
	}, err
}

func configurePredixy(l *lab, at site) (localserver.Spec, error) {
	path, err := at.writeFile("predixy.conf", fmt.Sprintf(`Bind %s
WorkerThreads 1
LogInfoSample 0
LogNoticeSample 0
StandaloneServerPool {
  Hash crc16
  Distribution modula
  RefreshMethod fixed
  ServerTimeout 5
%s}
`, at.listen, at.each("  Group s%[1]d {\n    + %[2]s\n  }\n")))
	return localserver.Spec{Program: l.predixy, Args: []string{path}, Addr: at.listen}, err
}

func configureMemcachedProxy(l *lab, at site) (localserver.Spec, error) {
	path, err := at.writeFile("proxy.lua", fmt.Sprintf(`function mcp_config_pools()
  mcp.backend_read_timeout(5)
  return mcp.pool({
%s  })
end

function mcp_config_routes(pool)
  local route = mcp.funcgen_new()
  local handle = route:new_handle(pool)
  route:ready({f = function(context)
    return function(request) return context:enqueue_and_wait(request, handle) end
  end})
  mcp.attach(mcp.CMD_ANY_STORAGE, route)
end
`, at.each("    mcp.backend('s%[1]d', '%[3]s', %[4]s),\n")))
	spec := localserver.Memcached(at.listen, "-c", fmt.Sprint(idleClients*3/2), "-o", "proxy_config="+path)
	spec.Program = l.memcachedProxy
	return spec, err
}
