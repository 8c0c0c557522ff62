package client_test

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/cacheproxy/cacheproxy/client"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// idleLife is less than the time after which idle connections close by themselves.
const idleLife = 5 * time.Second

// It counts for the whole process, so it runs alone.
func TestCloseLeavesNothingInTheProcess(t *testing.T) {
	dir, spare := t.TempDir(), testbed.Redis(t, "--user", "app", "on", ">sesame", "~*", "&*", "+@all")
	main := testbed.RedisPool("main", testbed.Redis(t, "--user", "app", "on", ">sesame", "~*", "&*", "+@all").Addr).
		With("auth: {username: app, password_file: password}")
	pages := testbed.MemcachedPool("pages", testbed.Memcached(t).Addr, testbed.Memcached(t).Addr).With("replication: {factor: 2}")
	b := newBed(t, main, pages)
	b.must(os.WriteFile(filepath.Join(dir, "password"), []byte("sesame"), 0o600))
	descriptors := func() int {
		open, err := os.ReadDir("/dev/fd")
		b.must(err)
		return len(open)
	}
	goroutines, open, processors := runtime.NumGoroutine(), descriptors(), runtime.GOMAXPROCS(0)

	m := b.join(func(c *client.Config) {
		c.Pools, c.Secrets.Dir, c.Loops = append(c.Pools, client.Pool{Name: "pages", Protocol: client.Memcached}), dir, 2*processors
	})
	mc := memcache.New("cacheproxy/pages")
	mc.DialContext, mc.Timeout = m.Dialer("pages"), testbed.Patience
	for i := range 20 {
		b.must(m.redis.Eval(t.Context(), "return redis.call('incr', KEYS[1])", []string{fmt.Sprint("k", i)}).Err())
		b.must(mc.Set(&memcache.Item{Key: fmt.Sprint("k", i)}))
	}
	main.Servers = append(main.Servers, spare.Addr)
	m.awaitRevision(b.route(main, pages))
	blocked := make(chan error)
	go func() { blocked <- m.redis.BLPop(t.Context(), 0, "queue").Err() }()
	testbed.Eventually(t, "a command to block", func() bool { return m.metric("private_connections") > 0 })
	if now := runtime.GOMAXPROCS(0); now != processors {
		t.Errorf("GOMAXPROCS went from %d to %d", processors, now)
	}

	b.must(m.Close())
	<-blocked
	b.must(m.redis.Close())
	for deadline := time.Now().Add(idleLife); runtime.NumGoroutine() > goroutines || descriptors() > open; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			var stacks strings.Builder
			_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1)
			t.Fatalf("%d goroutines and %d descriptors are left:\n%s", runtime.NumGoroutine()-goroutines, descriptors()-open, &stacks)
		}
	}
}
