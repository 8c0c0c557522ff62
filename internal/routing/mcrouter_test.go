package routing_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// positionalDocument has a pool p with a server on each port. more gives a server's further keys.
func positionalDocument(settings string, ports []int, more func(i int) string) []byte {
	var servers []string
	for i, port := range ports {
		servers = append(servers, fmt.Sprintf("{address: 'cache:%d'%s}", port, more(i)))
	}
	return fmt.Appendf(nil, "pools: {p: {protocol: memcached, %s, servers: [%s]}}", settings, strings.Join(servers, ", "))
}

func positionalTable(t *testing.T, settings string, ports []int, more func(i int) string) *routing.Table {
	t.Helper()
	table, err := routing.Parse(positionalDocument(settings, ports, more))
	if err != nil {
		t.Fatal(err)
	}
	return table
}

func nothingMore(int) string { return "" }

func TestMcrouterPlacementIsAStoredFormat(t *testing.T) {
	keys := []string{"", "user:1", "user:2", "cart:{7}:items", "page:/index.html", strings.Repeat("k", 200)}
	var ports []int
	for i := range 1000 {
		ports = append(ports, 5000-i)
	}
	for _, test := range []struct {
		settings, more string
		want           []int
	}{
		{"placement: ch3", "", []int{72, 471, 123, 197, 751, 707}},
		{"placement: ch3, salt: pepper", "", []int{973, 832, 685, 691, 690, 111}},
		{"placement: crc32", "", []int{0, 802, 48, 273, 752, 116}},
		{"placement: crc32, salt: pepper", "", []int{585, 487, 2, 85, 365, 231}},
		{"placement: ch3", ", ch3_weight: 0.1", []int{827, 544, 169, 480, 414, 659}},
	} {
		pool := positionalTable(t, test.settings, ports, func(int) string { return test.more }).Pools[0]
		for i, key := range keys {
			for _, spelt := range []string{key, key + "|#|x|#|y", "/east/web/" + key, "///" + key + "|#|"} {
				if got := pool.Place([]byte(spelt)); got != test.want[i] {
					t.Errorf("%s%s: %q is on server %d, want %d", test.settings, test.more, spelt, got, test.want[i])
				}
			}
		}
		longest := []byte(strings.Repeat("k", 250))
		if n := testing.AllocsPerRun(10, func() { pool.Place(longest) }); n != 0 {
			t.Errorf("%s%s: placing a key allocates %v times", test.settings, test.more, n)
		}
	}
}

func TestEachZonePlacesKeysAsAPoolOfItsOwn(t *testing.T) {
	// The zones are mixed in the list, and the first is not the first by name.
	zones, weights := []string{"west", "east", "west", "east", "west"}, []string{"1", "1", "0.5", "1", "1"}
	const settings = "placement: ch3, salt: s"
	both := positionalTable(t, settings+", replication: {factor: 2}", []int{1, 2, 3, 4, 5}, func(i int) string {
		return ", zone: " + zones[i] + ", ch3_weight: " + weights[i]
	}).Pools[0]
	west := positionalTable(t, settings, []int{1, 3, 5}, func(i int) string { return ", ch3_weight: " + weights[2*i] }).Pools[0]
	east := positionalTable(t, settings, []int{2, 4}, nothingMore).Pools[0]
	for i := range 500 {
		key := fmt.Appendf(nil, "key:%d|#|%d", i/2, i)
		if got, want := both.Holders(nil, key), []int{2 * west.Place(key), 2*east.Place(key) + 1}; !slices.Equal(got, want) {
			t.Fatalf("%s is on %v, want %v", key, got, want)
		}
	}
}

// Whatever the edit, a key whose servers change must leave a source for a destination.
func TestEditsOfPositionalPoolsMissNoMove(t *testing.T) {
	zoned := func(i int) string { return fmt.Sprint(", zone: z", i%2) }
	var tables []*routing.Table
	for _, ports := range [][]int{{1, 2, 3, 4}, {1, 2, 3, 4, 5}, {3, 2, 1, 4}, {1, 4, 3, 2}, {1, 2, 3, 9}} {
		tables = append(tables,
			positionalTable(t, "placement: ch3", ports, nothingMore),
			positionalTable(t, "placement: ch3, salt: s", ports, nothingMore),
			positionalTable(t, "placement: ch3", ports, func(i int) string { return fmt.Sprint(", ch3_weight: ", 1/float64(i+1)) }),
			positionalTable(t, "placement: crc32, replication: {factor: 2}", ports, nothingMore),
			positionalTable(t, "placement: crc32, replication: {factor: 2}", ports, zoned))
	}
	for a, from := range tables {
		for b, to := range tables {
			change, err := diff.Tables(from, to, []string{"p"})
			if err != nil || change.Moves() != (a != b) {
				t.Fatalf("from table %d to %d: %v; or keys move only in an edit that changes nothing", a, b, err)
			}
			for i := range 30 {
				if was, is, moves := change.Path("p", fmt.Append(nil, "key:", i)); moves && (!change.Node(was).Source || !change.Node(is).Destination) {
					t.Fatalf("from table %d to %d, key:%d moves unseen", a, b, i)
				}
			}
		}
	}
}

func TestMcrouterSettingsAreChecked(t *testing.T) {
	for _, test := range [][3]string{
		{"salt: x", "", "only ch3 and crc32 take a salt"},
		{"placement: ch3, salt: " + strings.Repeat("x", 257), "", "at most 256 bytes"},
		{"placement: ch3, hash_tag: '{}'", "", "has no hash tags"},
		{"placement: crc32, hash: crc32", "", "only ketama and modula"},
		{"placement: ch3", ", weight: 2", "takes no weight"},
		{"placement: crc32", ", ch3_weight: 1", "needs placement: ch3"},
		{"placement: ch3", ", ch3_weight: NaN", "from 0 to 1"},
		{"routing_prefixes: [/a/b/c]", "", "of the form /region/cluster/"},
		{"routing_prefixes: [/a/b/], mirror: {to: p}", "", "cannot be combined with mirror"},
	} {
		_, err := routing.Parse(positionalDocument(test[0], []int{1, 2}, func(int) string { return test[1] }))
		if err == nil || !strings.Contains(err.Error(), test[2]) {
			t.Errorf("%.40s%s: got %v, want %q", test[0], test[1], err, test[2])
		}
	}
}
