package e2e

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/cli/rollout"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const versionsPrefix = testbed.Prefix + "/versions/"

func (f *fleetBed) cli(stdin string, args ...string) cliRun {
	f.Helper()
	return runCLI(f.T, stdin, append(args, "--etcd", f.etcd.Addr)...)
}

func (f *fleetBed) operator() *etcd.Operator {
	operator, err := etcd.NewOperator(f.Context(), config.Etcd{Endpoints: []string{f.etcd.Addr}, Prefix: testbed.Prefix})
	f.must(err)
	f.Cleanup(operator.Close)
	return operator
}

func (f *fleetBed) awaitVersions(n int64) {
	f.Helper()
	testbed.Eventually(f, fmt.Sprint(n, " documents in the history"), func() bool {
		response, err := f.etcd.Client.Get(f.Context(), versionsPrefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
		return err == nil && response.Count == n
	})
}

func TestCLIAppliesAndRollsBackAcrossCompaction(t *testing.T) {
	f := newFleetBed(t)
	spare := testbed.Redis(t)
	one := testbed.Routing(testbed.RedisPool("main", f.servers["a"].Addr))
	two := testbed.Routing(testbed.RedisPool("main", f.servers["a"].Addr, spare.Addr))
	first := f.etcd.PutRouting(one)
	proxy := f.join(neverExpires)
	client, direct := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, spare.Addr)
	const keys = 50
	for i := range keys {
		client.Want("OK", "SET", fmt.Sprint("k", i), "v")
	}
	wantKeys := func(onSpare bool) {
		t.Helper()
		if size := len(direct.Keys()); (size != 0) != onSpare {
			t.Fatalf("the spare server has %d keys", size)
		}
		for i := range keys {
			client.Want("v", "GET", fmt.Sprint("k", i))
		}
	}

	f.cli(two, "plan", "-").want(0, "+      - {name: s1", "of keys move; the fleet carries them over", fmt.Sprint("--if-revision ", first))
	applied := printedJSON[rollout.Outcome](f.cli(two, "apply", "-", "--wait", "--json", "--if-revision", fmt.Sprint(first)).want(0, "100% settled"))
	if status := proxy.Status(); !applied.Settled || !status.Settled || status.RoutingRevision != applied.Applied {
		t.Fatalf("apply said %+v, and the proxy %+v", applied, status)
	}
	wantKeys(true)
	f.cli(one, "apply", "-", "--if-revision", fmt.Sprint(first)).want(4, "nothing was written")
	f.cli(two, "apply", "-").want(0, fmt.Sprint("Already stored as revision ", applied.Applied))

	f.awaitVersions(2)
	_, err := f.etcd.Client.Compact(t.Context(), f.etcdRevision(), clientv3.WithCompactPhysical())
	f.must(err)
	history := printedJSON[rollout.History](f.cli("", "history", "--json"))
	if len(history) != 2 || !history[0].InForce || history[0].Added != 1 || history[1].Revision != first || history[1].Text != one {
		t.Fatalf("the history is %#v", history)
	}
	f.cli("", "rollback", "--wait").want(0, "-      - {name: s1")
	wantKeys(false)

	// Only the fleet can find this fault, so only a wait reports it.
	for i := range keys {
		direct.Want("OK", "SET", fmt.Sprint("stray", i), "v")
	}
	f.cli("", "rollback", fmt.Sprint(applied.Applied), "--wait").want(1, "the fleet rejected revision", "stray keys")
	f.cli("", "rollback", "--wait").want(0, "was rejected")
	if status := proxy.Status(); status.RoutingError != "" {
		t.Errorf("after the rollback: %+v", status)
	}
	before := f.etcdRevision()
	f.cli(strings.Replace(one, "main", "other", 1), "apply", "-").want(1, `needs pool "main"`)
	if stored, err := f.operator().Survey(t.Context()); err != nil || stored.Document.Text != one || stored.Document.Revision > before {
		t.Errorf("a refused edit left %+v, %v", stored.Document, err)
	}
}

func TestCLIOfTwoOperatorsOnlyOneWrites(t *testing.T) {
	f := newFleetBed(t)
	operator := f.operator()
	seen, err := operator.Survey(t.Context())
	f.must(err)
	f.cli(f.routingTo("a"), "apply", "-", "--wait", "--timeout", "1ms").want(5, "no proxy is running; the first to start", "has not settled")
	_, err = rollout.Apply(t.Context(), operator, seen, rollout.Draft{Text: f.routingTo("b")})
	if !errors.Is(err, etcd.ErrConflict) {
		t.Errorf("the second operator got %v", err)
	}
	f.wantRoute("a", f.join(neverExpires))
}

func TestCLIHistoryIsBoundedAndVersioned(t *testing.T) {
	f := newFleetBed(t)
	operator := f.operator()
	for revision := range int64(etcd.MaxVersions + 2) {
		f.must(operator.Record(t.Context(), plan.Document{Revision: revision + 1, Text: fmt.Sprintln("# edit", revision+1)}))
	}
	f.awaitVersions(etcd.MaxVersions)
	if got := f.cli("", "history", "3").want(0).stdout; got != "# edit 3\n" {
		t.Errorf("revision 3 is %q", got)
	}
	f.cli("", "rollback", "2").want(1, "not in the history")
	_, err := f.etcd.Client.Put(t.Context(), versionsPrefix+"x", `{"format": 99}`)
	f.must(err)
	f.cli("", "history").want(1, "newer cacheproxy")
}

func TestCLIWithoutEtcdExits3(t *testing.T) {
	t.Parallel()
	unused := testbed.FreeAddr(t)
	runCLI(t, "", "status", "--etcd", unused).want(3, "etcd at "+unused+": no answer", "connection refused")
}

func TestCLIRollbackAfterARejectionRestoresTheOneInForce(t *testing.T) {
	f := newFleetBed(t)
	inForce := f.routingTo("a")
	revision := f.etcd.PutRouting(inForce)
	first := f.join(neverExpires)
	first.AwaitRevision(revision)
	first.Signal(os.Interrupt)
	f.must(first.Wait(testbed.Patience))
	f.cli(f.routingTo("b"), "apply", "-").want(0, "no proxy is running")
	f.cli(strings.Replace(inForce, "main", "other", 1), "apply", "-").want(0)
	f.join(neverExpires).AwaitMetric(1, "cacheproxy_routing_rejected")

	f.cli("", "rollback").want(0)
	if stored, err := f.operator().Survey(t.Context()); err != nil || stored.Document.Text != inForce {
		t.Errorf("the rollback stored %+v, %v", stored.Document, err)
	}
}

func TestCLIUnreadableCredentialsExit1(t *testing.T) {
	t.Parallel()
	const process = "listeners: [{protocol: redis, address: 'unix:unused', pool: main}]\netcd: {endpoints: [%q], %s}"
	for _, setting := range []string{"username: u, password_file: absent", "tls: {ca_file: absent}"} {
		runCLI(t, "", "status", "--config", tempDocument(t, fmt.Sprintf(process, testbed.FreeAddr(t), setting))).want(1, "absent")
	}
}
