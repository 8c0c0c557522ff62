package config

import (
	"strings"
	"testing"
)

func parseListener(listener string) (*Config, error) {
	return Parse([]byte("routing_file: r\nlisteners: [{pool: p, protocol: "+listener+"}]"), "/")
}

func TestClusterModeSettings(t *testing.T) {
	const on = "redis, address: '0.0.0.0:1', cluster_mode: true, advertise: "
	for given, want := range map[string]string{"a.example": "a.example", "'a:7'": "a:7", "'[::1]'": "::1", "'::1'": "::1", "'[::1]:7'": "[::1]:7", "''": ""} {
		if config, err := parseListener(on + given); err != nil || config.Listeners[0].Advertise != want {
			t.Errorf("%s: got %+v, %v", given, config, err)
		}
	}
	for listener, want := range map[string]string{
		"memcached, address: 'h:1', cluster_mode: true": "only a redis listener",
		"redis, address: 'unix:s', cluster_mode: true":  "unix socket",
		"redis, address: 'h:1', advertise: h":           "needs cluster_mode",
		on + "'0.0.0.0:7'":                              "at which clients reach",
		on + "':7'":                                     "at which clients reach",
		on + "'a b'":                                    "at which clients reach",
		on + "'redis://a:7'":                            "at which clients reach",
		on + "'a:0'":                                    "from 1 to 65535",
		on + "'unix:/s'":                                "from 1 to 65535",
		on + "7000":                                     "at which clients reach",
	} {
		if _, err := parseListener(listener); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", listener, err, want)
		}
	}
}
