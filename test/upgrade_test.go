package e2e

import (
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func (f *fleetBed) awaitCandidates(want int64) {
	f.Helper()
	testbed.Eventually(f, "the number of proxies in the election to be right", func() bool {
		response, err := f.etcd.Client.Get(f.Context(), testbed.Prefix+"/election/", clientv3.WithPrefix(), clientv3.WithCountOnly())
		return err == nil && response.Count == want
	})
}

func TestFleetLeavesNewerPlanAlone(t *testing.T) {
	for cause, newer := range map[string]string{
		"newer cacheproxy": `{"format": 99, "record": []}`,
		"new_key": plan.Encode(&plan.Plan{
			Generation: plan.Generation{Number: 99},
			Routing:    plan.Document{Revision: 99, Text: "new_key: 1"},
		}),
	} {
		t.Run(cause, func(t *testing.T) {
			f := newFleetBed(t)
			leader, follower := f.pair(expiresSoon)
			f.awaitCandidates(2)
			f.etcdctl("put", testbed.Prefix+"/plan", newer)
			f.awaitRejection(leader, cause)
			f.awaitCandidates(0)
			leader.AwaitMetric(0, "cacheproxy_leader")
			f.wantRefusal(leader)
			f.wantRefusal(follower)
			stored, err := f.etcd.Client.Get(t.Context(), testbed.Prefix+"/plan")
			if f.must(err); strings.TrimSpace(string(stored.Kvs[0].Value)) != strings.TrimSpace(newer) {
				t.Fatalf("the newer plan was replaced with %s", stored.Kvs[0].Value)
			}

			f.etcdctl("del", testbed.Prefix+"/plan")
			f.moveTo("b", leader, follower)
			leader.AwaitMetric(0, "cacheproxy_detached")
		})
	}
}
