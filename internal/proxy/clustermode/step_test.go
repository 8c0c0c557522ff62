package clustermode

import (
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// A fleet is a leader, and members that take up plans only when told to.
type fleet struct {
	plan    *plan.Plan
	members []plan.Member
	follows map[string]*plan.Plan // by address
}

func newFleet() *fleet { return &fleet{plan: &plan.Plan{}, follows: map[string]*plan.Plan{}} }

func listenerAt(address string) *config.Listener {
	return &config.Listener{Pool: "main", Advertise: address}
}

func (f *fleet) join(host, address string) {
	f.members = append(f.members, plan.Member{Host: host, FeatureReports: plan.FeatureReports{ClusterNodes: []plan.ClusterNode{NodeOf(listenerAt(address))}}})
	f.follow(len(f.members) - 1)
}

func (f *fleet) follow(i int) {
	f.members[i].Drained, f.follows[f.members[i].ClusterNodes[0].Address] = f.plan.Generation, f.plan
}

func (f *fleet) leave(i int) {
	delete(f.follows, f.members[i].ClusterNodes[0].Address)
	f.members = slices.Delete(f.members, i, i+1)
}

func (f *fleet) lead(trusted bool) (published bool) {
	d := &feature.Draft{Plan: f.plan, Next: new(*f.plan), Members: f.members, MembersTrusted: trusted}
	if published = advance(d); published {
		d.Next.Generation.Number++
		f.plan = d.Next
	}
	return published
}

func (f *fleet) settle() {
	for again := true; again; again = f.lead(true) {
		for i := range f.members {
			f.follow(i)
		}
	}
}

// listers counts the nodes of a client's map that would show it the keys.
func (f *fleet) listers(nodes []string) (count int, allAlive bool) {
	for _, address := range nodes {
		if f.follows[address] == nil {
			return 0, false
		}
		if ViewOf(f.follows[address], listenerAt(address)).ListsKeys() {
			count++
		}
	}
	return count, true
}

// However old a client's map, and however far behind each proxy, a scan either
// meets a node that has gone or finds the keys.
func TestNoMapHidesTheKeys(t *testing.T) {
	for seed := range uint64(100) {
		random, f := rand.New(rand.NewPCG(seed, 0)), newFleet()
		var maps [][]string
		for step := range 60 {
			switch action := random.IntN(6); {
			case action == 0 || len(f.members) == 0:
				f.join("host", fmt.Sprintf("10.0.%d.%d:6380", random.IntN(9), step))
			case action == 1:
				f.leave(random.IntN(len(f.members)))
			case action == 2:
				f.follow(random.IntN(len(f.members)))
			case f.lead(action != 3) && len(f.plan.Clusters) > 0:
				maps = append(maps, f.plan.Clusters[0].Nodes)
			}
			for _, nodes := range maps {
				if count, allAlive := f.listers(nodes); allAlive && count == 0 {
					t.Fatalf("seed %d, step %d: none of %v lists the keys", seed, step, nodes)
				}
			}
		}
		if f.settle(); len(f.members) > 0 {
			nodes := f.plan.Clusters[0].Nodes
			if count, _ := f.listers(nodes); count != 1 || len(nodes) != len(f.members) {
				t.Fatalf("seed %d: %d of %v list the keys, with %d members", seed, count, nodes, len(f.members))
			}
		}
	}
}

func TestALargeFleetAdvertisesAFew(t *testing.T) {
	f := newFleet()
	for i := range 2000 {
		f.join(fmt.Sprint("host", i), fmt.Sprintf("node%04d:6380", i))
	}
	if f.settle(); len(f.plan.Clusters[0].Nodes) != maxNodes {
		t.Fatalf("the plan has %d nodes", len(f.plan.Clusters[0].Nodes))
	}
	f.leave(1999)
	if f.join("another", "another:6380"); f.lead(true) {
		t.Error("proxies that are not advertised changed the plan")
	}
	if text := ViewOf(f.plan, listenerAt("another:6380")).Nodes(); strings.Count(text, "myself") != 1 || strings.Count(text, "master") != maxNodes {
		t.Errorf("one that is not advertised shows:\n%s", text)
	}
	if f.leave(5); f.lead(false) {
		t.Error("a proxy was dropped before it had time to register again")
	}
	if f.settle(); len(f.plan.Clusters[0].Nodes) != maxNodes || slices.Contains(f.plan.Clusters[0].Nodes, "node0005:6380") {
		t.Errorf("after one left, the nodes are %v", f.plan.Clusters[0].Nodes)
	}
}

func TestOnlyAlikeListenersShareACluster(t *testing.T) {
	f := newFleet()
	f.join("a", "127.0.0.1:1")
	f.join("b", "127.0.0.1:2")
	f.join("c", "balancer:1")
	f.join("d", "balancer:1")
	guarded := &config.Listener{Pool: "main", Advertise: "d:2", Users: []config.User{{Name: "app"}}}
	f.members[3].ClusterNodes = append(f.members[3].ClusterNodes, NodeOf(guarded))
	f.settle()
	for _, l := range []*config.Listener{listenerAt("127.0.0.1:1"), listenerAt("127.0.0.1:2"), listenerAt("balancer:1"), guarded} {
		if view := ViewOf(f.plan, l); !view.Planned || !view.ListsKeys() || !slices.Equal(view.nodes, []string{l.Advertise}) {
			t.Errorf("%s shows %+v, want itself alone", l.Advertise, view)
		}
	}
}

func TestAdvertisedAddress(t *testing.T) {
	bound := &net.TCPAddr{IP: net.IPv4(10, 1, 2, 3), Port: 7}
	for advertise, want := range map[string]string{"": "10.1.2.3:7", "nat": "nat:7", "nat:8": "nat:8", "::1": "[::1]:7"} {
		if got := Advertised(listenerAt(advertise), bound); got != want {
			t.Errorf("%q gave %q, want %q", advertise, got, want)
		}
	}
	own, err := net.InterfaceAddrs()
	host, _, _ := net.SplitHostPort(Advertised(listenerAt(""), &net.TCPAddr{IP: net.IPv6unspecified, Port: 7}))
	if !slices.ContainsFunc(own, func(address net.Addr) bool { return strings.HasPrefix(address.String(), host+"/") }) {
		t.Errorf("a listener on every interface advertises %q, which is none of %v (error: %v)", host, own, err)
	}
}
