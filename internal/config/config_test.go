package config

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const sample = "\ufeffthreads: '3'\r\nrouting_file: r.yaml\r\nlimits: {client_buffer: 2 mib}\r\n" +
	"listeners: [{protocol: Redis, address: 'unix:r.sock', pool: main}]\r\n"

func TestDefaultsAndPaths(t *testing.T) {
	c, err := Parse([]byte(sample), "/etc")
	if err != nil {
		t.Fatal(err)
	}
	if c.Threads != 3 || c.RoutingFile != "/etc/r.yaml" || c.Listeners[0].Protocol != "redis" || c.Listeners[0].Address != "unix:/etc/r.sock" ||
		c.Limits != (Limits{50000, 64 << 20, 1 << 20, 128 << 20, 1 << 20, 2 << 20, 1 << 30, 10 * time.Second}) {
		t.Errorf("got %+v", c)
	}
}

func TestFaults(t *testing.T) {
	for extra, want := range map[string]string{
		"etcd: {endpoints: ['h:1']}":                "line 2: routing_file: set either",
		"etcd: {endpoints: ['h:1'], lease_ttl: 1s}": "line 5: etcd.lease_ttl: must be at least 2s",
		"admin: 9150": "line 5: admin:",
	} {
		if _, err := Parse([]byte(sample+extra), "/"); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestAccessFaults(t *testing.T) {
	const process = "routing_file: r\nlisteners: [{address: 'h:1', pool: p, protocol: %s}]"
	for settings, want := range map[string]string{
		"redis, users: []":           "at least one user",
		"redis, users: ":             "users: a value is required",
		"redis, tls: ":               "tls: a value is required",
		"redis, tls: {cert_file: c}": "key_file: a value is required",
		"redis, tls: {cert_file: c, key_file: k, client_ca_file: ''}": "must name a file",
		"redis, users: [{name: a}]":                                   "either password_file or password_env",
		"redis, users: [{password: x}]":                               "unknown key",
		"redis, users: [{password_env: $P}]":                          "with no $",
		"redis, users: [{password_env: P}, {password_env: Q}]":        "duplicate user",
		"redis, users: [{password_env: P, key_prefixes: []}]":         "at least one prefix",
		"redis, users: [{password_env: P, key_prefixes: }]":           "a value is required",
		"redis, users: [{password_env: P, key_prefixes: ['a:*']}]":    "no * at its end",
		"redis, users: [{password_env: P, read_only: maybe}]":         "not true or false",
	} {
		if _, err := Parse(fmt.Appendf(nil, process, settings), "/"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", settings, err, want)
		}
	}
}

func TestShippedFilesAreValid(t *testing.T) {
	paths, _ := filepath.Glob("../../configs/*")
	if len(paths) == 0 {
		t.Fatal("no files")
	}
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if strings.HasPrefix(filepath.Base(path), "routing") {
			_, err = routing.Parse(data)
		} else if filepath.Base(path) != "invalidator.yaml" { // which deploy's tests load
			_, err = Load(path)
		}
		if err != nil {
			t.Errorf("%s: %v", path, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Fuzz(func(t *testing.T, data []byte) {
		_, err := Parse(data, "/")
		if fault, ok := errors.AsType[*yamlfile.Error](err); err != nil && (!ok || fault.Line < 1) {
			t.Fatalf("no line in %v", err)
		}
	})
}
