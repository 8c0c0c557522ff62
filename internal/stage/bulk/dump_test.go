package bulk

import (
	"errors"
	"fmt"
	"net/url"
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

func FuzzDumpLine(f *testing.F) {
	f.Add([]byte("a/b size=1 %"), uint16(63))
	f.Fuzz(func(t *testing.T, key []byte, size uint16) {
		parseDumpLine(key)
		line := fmt.Appendf(nil, "key=%s exp=-1 size=%d flags=0 \n", url.PathEscape(string(key)), size)
		if got, gotSize, ok := parseDumpLine(line); !ok || string(got) != string(key) || gotSize != int(size) {
			t.Errorf("%q gave %q, %d, %t", line, got, gotSize, ok)
		}
	})
}
