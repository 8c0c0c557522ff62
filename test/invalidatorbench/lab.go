package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gomodule/redigo/redis"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/database"
)

const patience = 10 * time.Minute

// A lab is the processes of one measurement.
type lab struct {
	server      *database.Server
	db          *database.Conn
	redisAddr   string
	cache       redis.Conn
	invalidator *localserver.Server
	rows        int // written so far
	closers     []func()
}

func (l *lab) close() {
	for _, closer := range slices.Backward(l.closers) {
		closer()
	}
}

func (l *lab) open(kind string) (err error) {
	var addresses [4]string
	for i := range addresses {
		port, err := localserver.ReservePort()
		if err != nil {
			return err
		}
		addresses[i], l.closers = port.Addr, append(l.closers, port.Release)
	}
	listener, proxyAdmin, admin := addresses[0], addresses[1], addresses[2]
	l.redisAddr = addresses[3]
	schema, err := l.openDatabase(kind)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "cacheproxy-bench-")
	if err != nil {
		return err
	}
	l.closers = append(l.closers, func() { _ = os.RemoveAll(dir) })
	for name, text := range map[string]string{
		"routing.yaml": fmt.Sprintf("pools: {main: {protocol: redis, stampede: {fence: 2s}, servers: [{address: %q}]}}", l.redisAddr),
		"serve.yaml":   fmt.Sprintf("{admin: %q, threads: 1, routing_file: routing.yaml, listeners: [{protocol: redis, address: %q, pool: main}]}", proxyAdmin, listener),
		"invalidator.yaml": fmt.Sprintf(`{admin: %q, source: {%s: {url_env: URL}}, target: {protocol: redis, address: %q}, tables: {%s.items: {keys: ["item:${id}"]}}}`,
			admin, l.server.Source(), listener, schema),
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			return err
		}
	}
	ours := func(command, admin string) localserver.Spec {
		return localserver.Spec{Program: *binary, Args: []string{command, "--config", filepath.Join(dir, command+".yaml")},
			Env: []string{"URL=" + l.server.URL("root", "bench")}, Addr: admin, Ready: localserver.ServesOK("http://" + admin + "/readyz")}
	}
	for _, spec := range []localserver.Spec{localserver.Redis(l.redisAddr, "--notify-keyspace-events", "Eg"), ours("serve", proxyAdmin), ours("invalidator", admin)} {
		if l.invalidator, err = localserver.Start(spec); err != nil { // the last one stays there
			return err
		}
		l.closers = append(l.closers, l.invalidator.Stop)
	}
	if l.cache, err = redis.Dial("tcp", l.redisAddr); err == nil {
		l.closers = append(l.closers, func() { _ = l.cache.Close() })
	}
	return err
}

func (l *lab) openDatabase(kind string) (schema string, err error) {
	if l.server, err = database.Start(kind); err != nil {
		return "", err
	}
	l.closers = append(l.closers, l.server.Stop)
	for _, step := range [][2]string{{"", "CREATE DATABASE bench"}, {"bench", "CREATE TABLE items (id bigint PRIMARY KEY, name varchar(80), n int)"}} {
		if l.db, err = l.server.Dial(step[0]); err != nil {
			return "", err
		}
		l.closers = append(l.closers, l.db.Close)
		if _, err := l.db.Query(step[1]); err != nil {
			return "", err
		}
	}
	switch kind {
	case database.Postgres:
		return "public", nil
	case database.MySQL:
		_, err = l.db.Query("SET cte_max_recursion_depth = 1000000000")
	}
	return "bench", err
}

func (l *lab) subscribe() (redis.PubSubConn, error) {
	conn, err := redis.Dial("tcp", l.redisAddr)
	events := redis.PubSubConn{Conn: conn}
	if err == nil {
		err = events.Subscribe("__keyevent@0__:del")
	}
	if err == nil {
		err, _ = events.Receive().(error)
	}
	return events, err
}

// field returns the number that follows a name at the start of a line.
func field(text []byte, name string) (float64, error) {
	_, rest, _ := strings.Cut(string(text), "\n"+name)
	if words := strings.Fields(rest); len(words) > 0 {
		return strconv.ParseFloat(words[0], 64)
	}
	return 0, fmt.Errorf("found no %s", name)
}

// awaitDeletes shows that it did not reach the last key by passing over others.
func (l *lab) awaitDeletes(want int) error {
	for began := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		page, err := http.Get("http://" + l.invalidator.Addr + "/metrics")
		if err != nil {
			return err
		}
		text, _ := io.ReadAll(page.Body) // a short page lacks the field
		_ = page.Body.Close()
		if got, err := field(text, "cacheproxy_invalidator_deletes_total"); err != nil || int(got) >= want {
			return err
		} else if time.Since(began) > 10*time.Second {
			return fmt.Errorf("it deleted %.0f keys for %d rows", got, want)
		}
	}
}

// peakMemory is the most that the invalidator has had resident since it started, in bytes.
func (l *lab) peakMemory() (int, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", l.invalidator.Pid()))
	if err != nil {
		return 0, err
	}
	kib, err := field(status, "VmHWM:")
	return int(kib) << 10, err
}
