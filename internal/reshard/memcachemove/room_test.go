package memcachemove

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// smallServer has so many MiB, and holds that many hundred items of 10 kB.
func smallServer(t *testing.T, limit, hundreds int, args ...string) *testbed.Server {
	server := testbed.Memcached(t, append([]string{"-m", fmt.Sprint(limit)}, args...)...)
	storeItems(t, server, "k", hundreds)
	return server
}

func storeItems(t *testing.T, server *testbed.Server, prefix string, hundreds int) {
	c, value := testbed.DialMemcached(t, server.Addr), strings.Repeat("v", 10_000)
	for i := range 100 * hundreds {
		c.Do(fmt.Sprintf("set %s%d 0 0 %d", prefix, i, len(value)), value)
	}
}

func measure(t *testing.T, setting string, before, after []*testbed.Server) *Room {
	table := func(servers []*testbed.Server) *routing.Table {
		text := "pools: {main: {protocol: memcached, " + setting + " servers: ["
		for _, server := range servers {
			text += fmt.Sprintf("{address: %q},", server.Addr)
		}
		parsed, err := routing.Parse([]byte(text + "]}}"))
		if err != nil {
			t.Fatal(err)
		}
		return parsed
	}
	change, err := diff.Tables(table(before), table(after), []string{"main"})
	if err != nil {
		t.Fatal(err)
	}
	room, err := Measure(t.Context(), change, func(*diff.Node) bool { return false }, func(*diff.Node) bool { return false })
	if err != nil {
		t.Fatal(err)
	}
	return room
}

func wantObstacle(t *testing.T, name string, err error, cause string) {
	t.Helper()
	if (cause == "") != (err == nil) || err != nil && (!errors.Is(err, move.ErrImpossible) || !strings.Contains(err.Error(), cause)) {
		t.Errorf("%s: got %v, want %q", name, err, cause)
	}
}

func TestRoomIsEstimatedBeforeCopying(t *testing.T) {
	t.Parallel()
	type servers = []*testbed.Server
	const evict = "when_full: evict,"
	roomy, full, fullToo := smallServer(t, 64, 6), smallServer(t, 4, 6), smallServer(t, 4, 6)
	peer, tiny, strict := smallServer(t, 4, 0), smallServer(t, 2, 0), smallServer(t, 2, 0, "-M")
	narrow := smallServer(t, 64, 0, "-I", "512k", "-o", "slab_chunk_max=16384")
	for name, test := range map[string]struct {
		setting       string
		before, after servers
		cause         string
	}{
		"half fits":            {"", servers{roomy}, servers{roomy, peer}, ""},
		"all does not":         {"", servers{roomy}, servers{peer}, "when_full: evict"},
		"unless it may evict":  {evict, servers{roomy}, servers{peer}, ""},
		"which -M cannot":      {evict, servers{roomy}, servers{strict}, "without -M"},
		"a smaller -I":         {evict, servers{roomy}, servers{narrow}, "raise its -I"},
		"a full pool grows":    {"", servers{full, fullToo}, servers{full, fullToo, peer}, ""},
		"or has a replacement": {"", servers{full}, servers{peer}, ""},
		"but not a small one":  {"", servers{full}, servers{tiny}, "when_full: evict"},
		"nor does it shrink":   {"", servers{full, fullToo}, servers{full}, "when_full: evict"},
		"unless it is let":     {evict, servers{full, fullToo}, servers{full}, ""},
	} {
		wantObstacle(t, name, measure(t, test.setting, test.before, test.after).Obstacle(), test.cause)
	}
}

func TestLostCopiesAreNoticed(t *testing.T) {
	t.Parallel()
	roomy, full := smallServer(t, 64, 1), smallServer(t, 2, 3)
	overfill := func(to *testbed.Server) { storeItems(t, to, "other", 3) }
	for name, test := range map[string]struct {
		setting string
		from    *testbed.Server
		args    []string
		mishap  func(to *testbed.Server)
		cause   string
	}{
		"none":                       {"", roomy, nil, func(to *testbed.Server) { storeItems(t, to, "other", 1) }, ""},
		"evictions":                  {"", roomy, nil, overfill, "it evicted"},
		"evictions that are let":     {"when_full: evict,", roomy, nil, overfill, ""},
		"evictions as on the source": {"", full, nil, overfill, ""},
		"refusals":                   {"", full, []string{"-M"}, overfill, "-M"},
		"a restart":                  {"when_full: evict,", full, nil, (*testbed.Server).Restart, "restarted"},
		"a flush":                    {"", roomy, nil, func(to *testbed.Server) { testbed.DialMemcached(t, to.Addr).Do("flush_all") }, "flushed"},
	} {
		to := smallServer(t, 2, 0, test.args...)
		room := measure(t, test.setting, []*testbed.Server{test.from}, []*testbed.Server{test.from, to})
		test.mishap(to)
		wantObstacle(t, name, room.Check(t.Context()), test.cause)
	}
}
