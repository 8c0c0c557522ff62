package discovery

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestLookUp(t *testing.T) {
	t.Parallel()
	dns := testbed.DNS(t)
	hosts := map[string][]string{
		"c-2.test.": {"127.0.0.9", "127.0.0.2", "::1"}, "c-10.test.": {"127.0.0.10"}, "six.test.": {"::1"}, "any.test.": {"0.0.0.0"},
	}
	two := []net.SRV{{Target: "c-10.test.", Port: 1}, {Target: "c-2.test.", Port: 2}}
	with := func(more ...net.SRV) []net.SRV { return slices.Concat(two, more) }
	ports := func(n int) (records []net.SRV) {
		for port := range n {
			records = append(records, net.SRV{Target: "c-2.test.", Port: uint16(port + 1)})
		}
		return records
	}
	const both = "[{c-2.test 127.0.0.2:2} {c-10.test 127.0.0.10:1}]"
	for _, c := range []struct {
		what, name string
		zone       testbed.Zone
		want       string
	}{
		{"SRV", "", testbed.Zone{Service: two}, both},
		{"a repeat and a backup", "", testbed.Zone{Service: with(two[0], net.SRV{Target: "six.test.", Port: 3, Priority: 9})}, both},
		{"one host twice", "", testbed.Zone{Service: ports(2)}, "[{c-2.test:1 127.0.0.2:1} {c-2.test:2 127.0.0.2:2}]"},
		{"truncated", "", testbed.Zone{Service: ports(40)}, "{c-2.test:40 127.0.0.2:40}]"},
		{"too many", "", testbed.Zone{Service: ports(routing.MaxDiscovered + 1)}, "lists 1025 servers"},
		{"empty", "", testbed.Zone{}, "looking up srv.test.: no such record"},
		{"no service", "", testbed.Zone{Service: []net.SRV{{Target: "."}}}, "lists 0 servers"},
		{"a target with no address", "", testbed.Zone{Service: with(net.SRV{Target: "gone.test.", Port: 1})}, "gone.test.: no such record"},
		{"a target that fails", "", testbed.Zone{Service: two, Failing: "c-2.test."}, "c-2.test.: server misbehaving"},
		{"a target that is no name", "", testbed.Zone{Service: with(net.SRV{Target: "a\"}\n<b>.test.", Port: 1})}, "invalid names"},
		{"addresses", "c-2.test", testbed.Zone{}, "[{127.0.0.2:7 127.0.0.2:7} {127.0.0.9:7 127.0.0.9:7}]"},
		{"only IPv6", "six.test", testbed.Zone{}, "[{[::1]:7 [::1]:7}]"},
		{"no server's address", "any.test", testbed.Zone{}, "which is no server's"},
	} {
		c.zone.Hosts = hosts
		dns.Serve(c.zone)
		source := routing.Discovery{SRV: "srv.test", Resolver: dns.Addr}
		if c.name != "" {
			source.SRV, source.Name, source.Port = "", c.name, 7
		}
		found, err := lookUp(t.Context(), source)
		got := fmt.Sprint(found.named(nil))
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", c.what, got, c.want)
		}
	}
}

func TestOnlyASteadyAnswerCounts(t *testing.T) {
	t.Parallel()
	// A letter is an answer and ! a failure. Under each, + if the reading is then steady.
	for script, want := range map[string]string{
		"aaaabbbcccddd":             "--++--+--+--+",
		"aa!aaa":                    "-----+",
		"aaabaaaaaa":                "--+------+",
		"ababbbbaaaabbbbbbbbbbbbbb": "----------------------+++",
	} {
		var r reading
		got := ""
		for _, step := range script {
			var err error
			if step == '!' {
				err = errors.ErrUnsupported
			}
			r = r.then(answer{{host: string(step)}}, err)
			got += map[bool]string{true: "+", false: "-"}[r.steady()]
		}
		if got != want {
			t.Errorf("%s: got %s, want %s", script, got, want)
		}
	}
}

func TestAServerKeepsItsNameAsItsHostGainsAndLosesOthers(t *testing.T) {
	t.Parallel()
	one, two := record{"h", netip.MustParseAddrPort("127.0.0.1:1")}, record{"h", netip.MustParseAddrPort("127.0.0.1:2")}
	both := answer{one, two}.named(answer{one}.named(nil))
	if got := fmt.Sprint(both, answer{two}.named(both)); got != "[{h 127.0.0.1:1} {h:2 127.0.0.1:2}] [{h:2 127.0.0.1:2}]" {
		t.Error(got)
	}
}

func TestArrangeKeepsPositions(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 2))
	some := func() (servers []routing.Found) {
		names, addresses := random.Perm(8), random.Perm(12)
		for i := range 1 + random.IntN(8) {
			servers = append(servers, routing.Found{Name: fmt.Sprint("n", names[i]), Address: fmt.Sprint("a", addresses[i])})
		}
		return servers
	}
	for range 2000 {
		current, listed := some(), some()
		servers, _ := arrange(current, listed)
		if len(servers) != len(listed) || slices.ContainsFunc(listed, func(s routing.Found) bool { return !slices.Contains(servers, s) }) {
			t.Fatalf("%v and %v gave %v", current, listed, servers)
		}
		for i, was := range current[:min(len(current), len(servers))] {
			if at := slices.IndexFunc(servers, func(s routing.Found) bool { return s.Name == was.Name }); at >= 0 && at != i {
				t.Fatalf("%v and %v gave %v, where %s has moved", current, listed, servers, was.Name)
			}
		}
	}
}
