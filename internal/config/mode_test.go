package config

import (
	"io/fs"
	"strings"
	"testing"
)

func TestSocketModeIsOctal(t *testing.T) {
	for listener, want := range map[string]fs.FileMode{
		"'unix:a', socket_mode: 0660": 0o660, "'unix:a', socket_mode: '660'": 0o660, "'unix:a', socket_mode: 0o777": 0o777,
		"'unix:a', socket_mode: 0999": 0, "'unix:a', socket_mode: 1777": 0, "'unix:a', socket_mode: 0": 0, "'a:1', socket_mode: 0660": 0,
	} {
		config, err := Parse([]byte("routing_file: r\nlisteners: [{protocol: redis, pool: p, address: "+listener+"}]"), "/")
		switch {
		case want == 0 && (err == nil || !strings.HasPrefix(err.Error(), "line 2: listeners[0].socket_mode: ")):
			t.Errorf("%s: got %v, want a refusal", listener, err)
		case want != 0 && (err != nil || config.Listeners[0].Mode() != want):
			t.Errorf("%s: got %+v, %v", listener, config, err)
		}
	}
}
