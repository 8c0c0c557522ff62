package client_test

import (
	"context"
	"crypto/rand"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/redis/go-redis/v9"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/client"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A bed is one fleet.
type bed struct {
	*testing.T
	prefix string
}

func newBed(t *testing.T, pools ...testbed.Pool) bed {
	b := bed{t, "/" + rand.Text()}
	b.route(pools...)
	return b
}

func (b bed) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b bed) route(pools ...testbed.Pool) (revision float64) {
	b.Helper()
	response, err := etcd.Put(b.Context(), b.prefix+"/routing", testbed.Routing(pools...))
	b.must(err)
	return float64(response.Header.Revision)
}

// count returns how many of the fleet's keys begin with a name.
func (b bed) count(name string) int64 {
	b.Helper()
	response, err := etcd.Get(b.Context(), b.prefix+"/"+name, clientv3.WithPrefix(), clientv3.WithCountOnly())
	b.must(err)
	return response.Count
}

// config is for the Redis pool "main".
func (b bed) config() client.Config {
	return client.Config{
		Etcd:  client.Etcd{Endpoints: etcd.Endpoints(), Prefix: b.prefix},
		Pools: []client.Pool{{Name: "main", Protocol: client.Redis}},
	}
}

func (b bed) tryJoin(cfg client.Config) (*client.Member, error) {
	ctx, cancel := context.WithTimeout(b.Context(), testbed.Patience)
	defer cancel()
	return client.Join(ctx, cfg)
}

type member struct {
	*client.Member
	bed
	redis    *redis.Client
	registry *prometheus.Registry
}

func (b bed) join(edits ...func(*client.Config)) *member {
	b.Helper()
	m, cfg := &member{bed: b, registry: prometheus.NewPedanticRegistry()}, b.config()
	cfg.Registerer = m.registry
	for _, edit := range edits {
		edit(&cfg)
	}
	var err error
	m.Member, err = b.tryJoin(cfg)
	b.must(err)
	// No retry may hide a failure.
	m.redis = redis.NewClient(&redis.Options{Dialer: m.Dialer("main"), MaxRetries: -1, ReadTimeout: testbed.Patience})
	b.Cleanup(func() { _ = m.redis.Close(); _ = m.Close() })
	return m
}

// metric sums the series of a counter or a gauge.
func (m *member) metric(name string) (sum float64) {
	m.Helper()
	families, err := m.registry.Gather()
	m.must(err)
	for _, family := range families {
		if family.GetName() == "cacheproxy_"+name {
			for _, series := range family.GetMetric() {
				sum += series.GetGauge().GetValue() + series.GetCounter().GetValue()
			}
		}
	}
	return sum
}

func (m *member) leads() bool { return m.metric("leader") == 1 }

func (m *member) awaitRevision(revision float64) {
	m.Helper()
	testbed.Eventually(m, "the edit to be in force", func() bool { return m.metric("routing_revision") == revision && m.metric("resharding") == 0 })
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one that says %q", err, text)
	}
}
