package e2e

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/internal/cli/overview"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestCLIStatusShowsLoadAndHealth(t *testing.T) {
	f := newFleetBed(t)
	revision := f.etcd.PutRouting(testbed.Routing(testbed.RedisPool("main", f.servers["a"].Addr).With("timeout: 5s")))
	proxy := f.join(neverExpires)
	proxy.AwaitRevision(revision)
	client := testbed.DialRedis(t, proxy.Addr("main"))
	// statusUnderLoad sends a request for as long as status runs.
	statusUnderLoad := func() cliRun {
		stop, stopped := make(chan struct{}), make(chan struct{})
		defer func() { close(stop); <-stopped }()
		go func() {
			defer close(stopped)
			for _, err := client.Try("GET", "k"); err == nil; _, err = client.Try("GET", "k") {
				select {
				case <-stop:
					return
				case <-time.After(5 * time.Millisecond):
				}
			}
		}()
		return f.cli("", "status", "--json", "--check", "--window", "100ms")
	}

	testbed.Eventually(t, "status to see the load", func() bool {
		status := printedJSON[overview.Status](statusUnderLoad().want(0))
		if status.RoutingRevision != revision || len(status.Proxies) != 1 || !status.Proxies[0].Leader || len(status.Servers) != 1 {
			t.Fatalf("got %#v", status)
		}
		server := status.Servers[0]
		return server.State == "up" && server.Load.Requests > 0 && server.Load.Errors == 0
	})

	f.servers["a"].Kill()
	client.Do("GET", "k")
	proxy.AwaitMetric(1, "cacheproxy_server_breaker_open")
	f.cli("", "status", "--check", "--window", "1ms").want(6, "failing", "Problem: server s0 of pool main fails for 1 of 1 proxies")
}

func TestCLIHotKeysStayTextAndAreWatched(t *testing.T) {
	f := newFleetBed(t)
	pinning := func(key string) string {
		return testbed.Routing(testbed.RedisPool("main", f.servers["a"].Addr).With(`hot_keys: {pinned: ["` + key + `"]}`))
	}
	f.etcd.PutRouting(pinning(`\e[2J\n<b>`))
	f.join(neverExpires)
	watch := testbed.StartChecked(t, localserver.Spec{
		Program: testbed.Binary(t), Args: []string{"hotkeys", "--watch", "--json", "--interval", "100ms", "--etcd", f.etcd.Addr},
		Env: []string{"GORACE=atexit_sleep_ms=0"}, Ready: func() error { return nil },
	})
	awaitKey := func(key string) {
		t.Helper()
		testbed.Eventually(t, "the watch to show a key", func() bool {
			lines := strings.Split("\n"+watch.Log(), "\n")
			var keys overview.HotKeys
			return json.Unmarshal([]byte(lines[len(lines)-2]), &keys) == nil && len(keys) == 1 && keys[0].Key == key
		})
	}
	awaitKey("\x1b[2J\n<b>")
	table := f.cli("", "hotkeys", "--pool", "main").want(0, `pinned  "\x1b[2J\n<b>"`)
	if strings.Contains(table.stdout+watch.Log(), "\x1b") {
		t.Errorf("an escape got through: %q", table.stdout+watch.Log())
	}
	f.cli("", "hotkeys", "--pool", "mian").want(1, `the nearest is "main"`)

	f.etcd.PutRouting(pinning("next"))
	awaitKey("next")
	watch.Signal(os.Interrupt)
	f.must(watch.Wait(testbed.Patience))
}
