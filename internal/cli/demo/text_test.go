package demo

import (
	"strings"
	"testing"
)

func TestViralLineIsOneThatViralTakes(t *testing.T) {
	t.Parallel()
	for addresses, want := range map[Addresses]string{
		{Redis: "localhost:7380", Admin: "0.0.0.0:9150"}:   "viral --redis 127.0.0.1:7380 --admin 127.0.0.1:9150\n",
		{Redis: "[::1]:7380", Admin: ":9150"}:              "viral --redis [::1]:7380 --admin 127.0.0.1:9150\n    curl -s http://127.0.0.1:9150/",
		{Redis: "192.0.2.1:7380", Admin: "127.0.0.1:9150"}: "needs --redis and --admin on loopback",
	} {
		var out strings.Builder
		d := &demo{Addresses: addresses, out: &out, redis: make([]string, redisServers)}
		if d.printInstructions("cacheproxy"); !strings.Contains(out.String(), want) {
			t.Errorf("%+v: no %q in:%s", addresses, want, &out)
		}
	}
}
