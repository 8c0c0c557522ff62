//go:build linux

package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/localserver"
)

// A peer is a proxy under test. configure writes its files and says how to run
// it, listening on loopback only.
type peer struct {
	name      string
	configure func(l *lab, listen, admin string) (localserver.Spec, error)
}

const nearCache = "near_cache: {ttl: 1s}"

var (
	cacheproxy = peer{"cacheproxy", func(l *lab, listen, admin string) (localserver.Spec, error) {
		return configureCacheproxy(l, listen, admin, l.hotKeys())
	}}
	withNearCache = peer{"near cache", func(l *lab, listen, admin string) (localserver.Spec, error) {
		return configureCacheproxy(l, listen, admin, l.hotKeys(), nearCache)
	}}
	withoutSampling = peer{"no sampling", func(l *lab, listen, admin string) (localserver.Spec, error) {
		return configureCacheproxy(l, listen, admin, "hot_keys: {mode: off}")
	}}
	twemproxy = peer{"twemproxy", configureTwemproxy}

	// peers starts with the one that the others are compared with.
	peers = []peer{cacheproxy, withoutSampling, twemproxy}
)

// hotKeys sets the mode that a fleet has by default.
func (o options) hotKeys() string {
	if o.minRate == 0 {
		return "hot_keys: {mode: copy}"
	}
	return fmt.Sprintf("hot_keys: {mode: copy, min_rate: %d}", o.minRate)
}

func configureCacheproxy(l *lab, listen, admin string, settings ...string) (localserver.Spec, error) {
	routing := fmt.Sprintf("pools:\n  main:\n    protocol: %s\n    timeout: 5s\n    %s\n    servers:\n",
		l.protocol.name, strings.Join(settings, "\n    "))
	// Names keep placement the same from run to run, whatever the ports.
	for i, backend := range l.backends {
		routing += fmt.Sprintf("      - {name: s%d, address: %q}\n", i, backend)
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
	for i, backend := range l.backends {
		config += fmt.Sprintf("    - %s:1 s%d\n", backend, i)
	}
	path, err := l.writeFile("nutcracker.yml", config)
	host, port, _ := net.SplitHostPort(admin)
	return localserver.Spec{
		Program: program,
		Args:    []string{"--conf-file", path, "--stats-addr", host, "--stats-port", port},
		Addr:    listen,
	}, err
}

// writeFile replaces the file at once, since a running proxy may be watching it.
func (l *lab) writeFile(name, content string) (path string, err error) {
	path = filepath.Join(l.dir, name)
	if err := os.WriteFile(path+".new", []byte(content), 0o600); err != nil {
		return "", err
	}
	return path, os.Rename(path+".new", path)
}
