package diff

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// sketch builds a table from lines such as "main a@1 b@2*3 | placement: jump".
func sketch(t *testing.T, pools string) *routing.Table {
	t.Helper()
	document := "pools:\n"
	for pool := range strings.SplitSeq(pools, ";") {
		list, settings, _ := strings.Cut(pool, "|")
		words := strings.Fields(list)
		document += fmt.Sprintf("  %s: {protocol: redis, servers: [", words[0])
		for _, server := range words[1:] {
			name, rest, _ := strings.Cut(server, "@")
			document += fmt.Sprintf("{name: %s, address: 'h:%s, ", name, strings.Replace(rest+"*1", "*", "', weight: ", 1))
			document = strings.TrimSuffix(strings.TrimSuffix(document, ", "), "*1") + "}, "
		}
		document += "], " + settings + "}\n"
	}
	return mustParse(t, document)
}

func mustParse(t *testing.T, document string) *routing.Table {
	t.Helper()
	table, err := routing.Parse([]byte(document))
	if err != nil {
		t.Fatal(err, document)
	}
	return table
}

func TestDiffFindsSourcesAndDestinations(t *testing.T) {
	for _, test := range []struct{ from, to, want string }{
		{"main a@1 b@2", "main b@2 a@1 | timeout: 2s; unused c@3", ""},
		{"main a@1 b@2", "main a@1 b@9", "h:2> >h:9"},
		{"main a@1", "main renamed@1 | placement: slots", ""},
		{"main a@1 b@2 | placement: ketama", "main b@2 a@1 | placement: ketama", ""},
		{"main a@1; unused b@2", "main a@1; unused c@3", ""},
		{"main a@1", "main a@1 | prefixes: {x: other}; other b@1", ""},
		{"main a@1", "main a@1 b@2 | reshard: swap", ""},
		{"main a@1 b@2", "main a@1 b@2 c@3", "h:1> h:2> >h:3"},
		{"main a@1 b@2 c@3", "main a@1 b@2", ">h:1 >h:2 h:3>"},
		{"main a@1 b@2 c@3 | placement: rendezvous", "main a@1 b@2 | placement: rendezvous", ">h:1 >h:2 h:3>"},
		{"main a@1", "main a@1 | prefixes: {x: other}; other b@2", "h:1> >h:2"},
		{"main a@1; second a@1", "main a@1 b@2; second a@1 b@2", "h:1> >h:2"},
		{"main a@1; second a@1", "main a@1 b@2; second a@1", "two destinations"},
		{"main a@1; second b@2", "main c@3; second c@3", "keys of the same name"},
		{"main a@1", "main a@1 | database: 2", "h:1> >h:1"},
		{"main a@1", "main a@1 | tls: {}, auth: {password_env: P}", ""},
		{"main a@1; second a@1 | database: 1", "main a@1 b@2; second a@1 | database: 1", "h:1> >h:2"},
		{"main a@1", "main a@2 b@1", "h:1> >h:2"},
	} {
		change, err := Tables(sketch(t, test.from), sketch(t, test.to), []string{"main", "second"})
		if err != nil {
			if test.want == "" || !strings.Contains(err.Error(), test.want) {
				t.Errorf("%s to %s: %v", test.from, test.to, err)
			}
			continue
		}
		var roles []string
		for _, node := range change.Nodes {
			if node.Source {
				roles = append(roles, node.Address+">")
			}
			if node.Destination {
				roles = append(roles, ">"+node.Address)
			}
		}
		if got := strings.Join(roles, " "); got != test.want || change.Moves() != (got != "") {
			t.Errorf("%s to %s: got %q, want %q", test.from, test.to, got, test.want)
		}
	}
}

func TestDiffMissesNoMovingKey(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 60 {
		placements := []placement.Algorithm{placement.Slots, placement.Rendezvous, placement.Jump, placement.Ketama, placement.Modula}
		describe := func(algorithm placement.Algorithm) string {
			text := "main"
			for _, i := range random.Perm(4)[:2+random.IntN(3)] {
				text += fmt.Sprintf(" %c%d@%d*%d", "aaab"[random.IntN(4)], i, i+1, 1+random.IntN(5)/4)
			}
			return text + " | placement: " + string(algorithm)
		}
		before, after := describe(placements[round%5]), describe(placements[(round+random.IntN(5)/4)%5])
		from, to := sketch(t, before), sketch(t, after)
		change, err := Tables(from, to, []string{"main"})
		if err != nil {
			t.Fatal(err)
		}
		for i := range 300 {
			key := []byte(strconv.Itoa(i * 7919))
			was, is, moves := change.Path("main", key)
			source, destination := change.Node(was), change.Node(is)
			leaves, _ := change.Fate(source, key)
			arrives, _ := change.Fate(destination, key)
			if moves != (was.Address() != is.Address()) || moves != (leaves == Leaves) || moves != (arrives == Stray) ||
				moves && (!source.Source || !destination.Destination) {
				t.Fatalf("%s to %s: key %s goes from %+v to %+v", before, after, key, source, destination)
			}
		}
	}
}
