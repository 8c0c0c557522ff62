package bulk

import (
	"errors"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestDumpReadsOldAndNewServers(t *testing.T) {
	t.Parallel()
	const (
		oldItem = "key=a%2Fb exp=-1 la=1 cas=2 fetch=no cls=1 size=63\n"
		newItem = "key=a%2Fb exp=-1 la=1 cas=2 fetch=no cls=1 size=63 flags=0 \n"
	)
	for reply, want := range map[string]struct {
		keys string
		err  error
	}{
		oldItem + "END\r\n":                      {keys: "a/b"},
		"OK\r\n" + newItem + "END\r\n":           {keys: "a/b"},
		"OK\r\nEND\r\n":                          {},
		"OK\r\nERROR locked try again later\r\n": {err: errBusy},
	} {
		server := testbed.ScriptedMemcached(t, func([]string) string { return reply })
		pool := &routing.Pool{Protocol: protocol.Memcached, Servers: []routing.Server{{Address: server}}}
		var keys strings.Builder
		hear := func(key []byte, _ int) error {
			_, err := keys.Write(key)
			return err
		}
		if err := dump(t.Context(), routing.Place{Pool: pool}, hear); !errors.Is(err, want.err) || keys.String() != want.keys {
			t.Errorf("%q gave the keys %q and the error %v", reply, keys.String(), err)
		}
	}
}
