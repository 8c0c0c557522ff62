package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestIOURingIsUsedUnlessTurnedOff(t *testing.T) {
	t.Parallel()
	routing := testbed.Routing(testbed.RedisPool("main", testbed.Redis(t).Addr))
	for setting, want := range map[string]int{"": 2, "io_uring: false": 0} {
		proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: routing, Threads: 2, Extra: setting})
		testbed.DialRedis(t, proxy.Addr("main")).Want("OK", "SET", "k", "v")
		if strings.Contains(proxy.Log(), "io_uring is not available") {
			want = 0
		}
		descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", proxy.Pid()))
		rings := 0
		for _, descriptor := range descriptors {
			if target, _ := os.Readlink(descriptor); strings.Contains(target, "io_uring") {
				rings++
			}
		}
		if rings != want || len(descriptors) == 0 {
			t.Errorf("with %q, %d of %d descriptors are rings; want %d", setting, rings, len(descriptors), want)
		}
	}
}
