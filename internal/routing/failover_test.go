package routing

import (
	"strings"
	"testing"
)

func TestBadFailoverNamesItsCause(t *testing.T) {
	for failover, cause := range map[string]string{
		"{to: guter}":                 `the nearest choice is "gutter"`,
		"{to: pages}":                 "speaks memcached",
		"{to: main}":                  `write "next"`,
		"{to: Next}":                  "no next one",
		"{to: gutter, max_out: 0%}":   "percentage",
		"{to: gutter, max_out: half}": "percentage",
	} {
		_, err := Parse([]byte(`pools:
  gutter: {protocol: redis, servers: [{address: "127.0.0.1:1"}]}
  pages: {protocol: memcached, servers: [{address: "127.0.0.1:2"}]}
  main: {protocol: redis, servers: [{address: "127.0.0.1:3"}], failover: ` + failover + "}"))
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("failover: %s gave %v, want %q", failover, err, cause)
		}
	}
}
