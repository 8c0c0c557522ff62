//go:build upgrade

// Package upgrade runs the previous release beside this build, in one fleet.
package upgrade

import (
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// previousCommit is the release that a fleet upgrades from.
const previousCommit = "433e7a8"

// previous is the path of its program.
var previous string

func TestMain(m *testing.M) {
	flag.Parse()
	dir, err := os.MkdirTemp("", "cacheproxy-previous-")
	if err != nil {
		log.Fatal(err)
	}
	if previous, err = buildPrevious(dir); err != nil {
		_ = os.RemoveAll(dir)
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	testbed.Main(m)
}

func buildPrevious(dir string) (program string, err error) {
	run := func(in string, args ...string) error {
		cmd := exec.Command(args[0], args[1:]...)
		// It is built as released. With -trimpath, Go's cache serves a build in another folder.
		cmd.Dir, cmd.Env = in, append(os.Environ(), "CGO_ENABLED=0", "GOFLAGS=-trimpath -buildvcs=false")
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", strings.Join(args, " "), err, out)
		}
		return nil
	}
	archive, program := filepath.Join(dir, "source.tar"), filepath.Join(dir, "cacheproxy")
	if err := run("../..", "git", "archive", "--output", archive, previousCommit); err != nil {
		return "", fmt.Errorf("this test needs a git clone that has commit %s; in a shallow one, run git fetch --unshallow\n%w", previousCommit, err)
	}
	if err := run(dir, "tar", "-xf", archive); err != nil {
		return "", err
	}
	return program, run(dir, "go", "build", "-ldflags=-w", "-o", program, "./cmd/cacheproxy")
}

// The gate rests on a list of what the previous release reads, so that release is asked.
func TestAdditionsAreWhatThePreviousReleaseRejects(t *testing.T) {
	t.Parallel()
	const servers = ", servers: [{address: 'h:1'}, {address: 'h:2'}]"
	pools := []string{
		"protocol: redis, discovery: {srv: cache.test}",
		"protocol: memcached, replication: {factor: 2}, servers: [{address: 'h:1', zone: a}, {address: 'h:2', zone: b}]",
		"protocol: memcached, placement: ch3, servers: [{address: 'h:1', ch3_weight: 0.5}]",
		"protocol: redis, replica_reads: {mode: same_zone, max_lag: 1s, on_primary_down: replica, zones: {a: [10.0.0.0/8]}}, servers: [{address: 'h:1', replicas: ['h:2']}]",
		"protocol: redis, placement: slots, servers: [{name: a, address: 'h:1', slots: 0-16383}]",
		"protocol: redis, cluster: ['h:1']",
	}
	for _, setting := range []string{
		"databases: 1", "databases: 4", "stampede: {fence: 1s}", "stampede: {lease: 1s, ttl_jitter: 5%}", "when_full: evict",
		"namespaces: [{pattern: 'user:*:'}]", "namespaces: null", "split_counters: {prefixes: [views]}",
		"placement: ch3", "placement: CRC32", "placement: ch3, salt: s", "routing_prefixes: [/a/b/]", "placement: ketama, hash: crc32",
		"auth: {username: u, password_env: P}", "tls: {ca_file: c, cert_file: c, key_file: k, server_name: n}", "database: 2",
		"hot_keys: {mode: copy, min_rate: 5, copy_ttl: 1s, pinned: [k]}, near_cache: {ttl: 1s, max_size: 1MiB}",
		"failover: {to: next, ttl: 5s, on_lost_track: flush, max_out: 50%, max_keys: 9}, on_read_error: miss",
		"reshard: swap, strays: delete, reshard_rate: 5, timeout: 2s, hash_tag: '[]'",
	} {
		pools = append(pools, "protocol: redis, "+setting+servers, "protocol: memcached, "+setting+servers)
	}
	documents, _ := filepath.Glob("../../configs/routing*.yaml")
	for i, pool := range pools {
		documents = append(documents, filepath.Join(t.TempDir(), fmt.Sprint(i, ".yaml")))
		must(t, os.WriteFile(documents[len(documents)-1], []byte("pools: {main: {"+pool+"}}\n"), 0o600))
	}
	read := map[bool]int{}
	for _, path := range documents {
		text, err := os.ReadFile(path)
		must(t, err)
		table, err := routing.Parse(text)
		if err != nil {
			continue // a setting of the other protocol
		}
		out, err := exec.Command(previous, "check", path).CombinedOutput()
		if read[err == nil]++; (err == nil) != (len(table.Additions()) == 0) {
			t.Errorf("the additions are %q, but the previous release said %s of %s", table.Additions(), out, text)
		}
	}
	if read[true] < 15 || read[false] < 15 {
		t.Errorf("it read only %d documents, and rejected %d", read[true], read[false])
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
