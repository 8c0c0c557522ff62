//go:build linux

package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/cacheproxy/cacheproxy/internal/localserver"
)

// A peer is a proxy under test. configure writes its files and says how to run
// it, listening on loopback only.
type peer struct {
	name      string
	configure func(l *lab, listen, admin string) (localserver.Spec, error)
}

// peers starts with the one that the others are compared with.
var peers = []peer{
	{"cacheproxy", configureCacheproxy},
	{"twemproxy", configureTwemproxy},
}

func configureCacheproxy(l *lab, listen, admin string) (localserver.Spec, error) {
	routing := fmt.Sprintf("pools:\n  main:\n    protocol: %s\n    timeout: 5s\n    servers:\n", l.protocol.name)
	for _, backend := range l.backends {
		routing += fmt.Sprintf("      - {address: %q}\n", backend)
	}
	process := fmt.Sprintf(`admin: %s
threads: 1
routing_file: routing.yaml
listeners:
  - {protocol: %s, address: %q, pool: main}
`, admin, l.protocol.name, listen)

	_, routingErr := l.writeFile("routing.yaml", routing)
	path, err := l.writeFile("cacheproxy.yaml", process)
	return localserver.Spec{
		Program: l.binary,
		Args:    []string{"serve", "--config", path},
		Ready:   localserver.ServesOK("http://" + admin + "/readyz"),
	}, errors.Join(routingErr, err)
}

func configureTwemproxy(l *lab, listen, admin string) (localserver.Spec, error) {
	program, err := localserver.Find("nutcracker")
	if err != nil {
		// Debian puts it where only root's PATH looks.
		if program, err = localserver.Find("/usr/sbin/nutcracker"); err != nil {
			return localserver.Spec{}, errors.New("twemproxy is missing; install it with: apt-get install nutcracker")
		}
	}
	config := fmt.Sprintf(`main:
  listen: %s
  redis: %t
  hash: fnv1a_64
  distribution: ketama
  timeout: 5000
  servers:
`, listen, l.protocol.name == "redis")
	for _, backend := range l.backends {
		config += fmt.Sprintf("    - %s:1\n", backend)
	}
	path, err := l.writeFile("nutcracker.yml", config)
	host, port, _ := net.SplitHostPort(admin)
	return localserver.Spec{
		Program: program,
		Args:    []string{"--conf-file", path, "--stats-addr", host, "--stats-port", port},
		Addr:    listen,
	}, err
}

func (l *lab) writeFile(name, content string) (path string, err error) {
	path = filepath.Join(l.dir, name)
	return path, os.WriteFile(path, []byte(content), 0o600)
}
