//go:build linux

package main

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

const backendCount = 4

// A lab starts the processes of a study, and ends them.
type lab struct {
	options
	dir      string
	proxyCPU int
	protocol dialect
	bars     *chart

	cleanups []func()
}

// A site is where one proxy runs.
type site struct {
	dir           string
	listen, admin string
	backends      []string
}

// A subject is a running peer and the connections to it.
type subject struct {
	site
	pid  int // 0 without a proxy
	load *generator
}

func (l *lab) startBackends(count int) (addrs []string, err error) {
	for range count {
		addr, err := l.reserve()
		if err != nil {
			return nil, err
		}
		if _, err := l.start(l.protocol.backend(addr)); err != nil {
			return nil, err
		}
		addrs = append(addrs, addr)
	}
	return addrs, nil
}

func (l *lab) launch(p peer, backends []string, connections int) (s subject, err error) {
	s.backends, s.listen = backends, backends[0]
	if p.configure != nil {
		if s.pid, err = l.startProxy(p, &s.site); err != nil {
			return s, err
		}
	}
	s.load, err = l.connect(s.listen, p.manners, connections)
	return s, err
}

func (l *lab) startProxy(p peer, at *site) (pid int, err error) {
	if at.dir, err = os.MkdirTemp(l.dir, ""); err != nil {
		return 0, err
	}
	if at.listen, err = l.reserve(); err != nil {
		return 0, err
	}
	if at.admin, err = l.reserve(); err != nil {
		return 0, err
	}
	spec, err := p.configure(l, *at)
	if err != nil {
		return 0, err
	}
	spec.Args = append([]string{"--cpu-list", strconv.Itoa(l.proxyCPU), spec.Program}, spec.Args...)
	spec.Program = "taskset"
	server, err := l.start(spec)
	if err != nil {
		return 0, err
	}
	return server.Pid(), nil
}

func (l *lab) connect(addr string, how manners, connections int) (*generator, error) {
	load, err := newGenerator(addr, how, connections)
	if err == nil {
		l.cleanups = append(l.cleanups, load.close)
	}
	return load, err
}

func (l *lab) reserve() (addr string, err error) {
	port, err := localserver.ReservePort()
	if err != nil {
		return "", err
	}
	l.cleanups = append(l.cleanups, port.Release)
	return port.Addr, nil
}

func (l *lab) start(spec localserver.Spec) (*localserver.Server, error) {
	server, err := localserver.Start(spec)
	if err == nil {
		// Nothing here is worth the wait for a clean exit.
		l.cleanups = append(l.cleanups, server.Stop, server.Kill)
	}
	return server, err
}

// closeFrom undoes all but the first kept things that the lab set up.
func (l *lab) closeFrom(kept int) {
	for _, cleanup := range slices.Backward(l.cleanups[kept:]) {
		cleanup()
	}
	l.cleanups = l.cleanups[:kept]
}

// writeFile replaces the file at once, since a running proxy may be watching it.
func (s site) writeFile(name, content string) (path string, err error) {
	path = filepath.Join(s.dir, name)
	if err := os.WriteFile(path+".new", []byte(content), 0o600); err != nil {
		return "", err
	}
	return path, os.Rename(path+".new", path)
}
