package chaos

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const scrapeInterval = time.Second

// An observer gathers evidence: every plan from etcd, and the proxies' metrics.
type observer struct {
	clock
	t         *testing.T
	endpoints []string
	etcd      *clientv3.Client
	watching  sync.WaitGroup

	stopScraping func()
	scraping     sync.WaitGroup

	mu   sync.Mutex
	seen evidence
}

func startObserver(t *testing.T, c clock, endpoints, admins []string) *observer {
	o := &observer{clock: c, t: t, endpoints: endpoints}
	o.followPlans()
	ctx, cancel := context.WithCancel(t.Context())
	o.stopScraping = cancel
	for _, admin := range admins {
		o.scraping.Go(func() { o.followMetrics(ctx, admin) })
	}
	t.Cleanup(o.stop)
	return o
}

func (o *observer) note(change func(*evidence)) {
	o.mu.Lock()
	defer o.mu.Unlock()
	change(&o.seen)
}

func (o *observer) stop() {
	o.stopScraping()
	o.scraping.Wait()
	o.stopWatching()
}

func (o *observer) stopWatching() {
	if o.etcd != nil {
		_ = o.etcd.Close()
		o.watching.Wait()
	}
}

func (o *observer) finish() *evidence {
	o.stop()
	o.seen.endRound(o.now(), o.now())
	return &o.seen
}

// followPlans starts from etcd's first revision, so it is called again if that is wiped.
func (o *observer) followPlans() {
	o.stopWatching()
	redialQuickly := grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 2, MaxDelay: 200 * time.Millisecond},
		MinConnectTimeout: testbed.Patience,
	})
	client, err := clientv3.New(clientv3.Config{Endpoints: o.endpoints, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{redialQuickly}})
	if err != nil {
		o.t.Fatal(err)
	}
	o.etcd = client
	o.watching.Go(func() {
		var view *plan.View
		for next := int64(1); client.Ctx().Err() == nil; {
			for response := range client.Watch(client.Ctx(), testbed.Prefix+"/plan", clientv3.WithRev(next)) {
				for _, change := range response.Events {
					next = change.Kv.ModRevision + 1
					p, err := plan.Decode[plan.Plan](change.Kv.Value)
					if err == nil && p.Routing.Exists() {
						if view, err = plan.Compile(p, view); err == nil {
							o.note(func(e *evidence) { e.plans = append(e.plans, published{view, p.Published.Sub(o.began)}) })
						}
					}
					if err != nil {
						o.t.Errorf("the plan in etcd: %v", err)
					}
				}
			}
		}
	})
}

// followMetrics adds up what a proxy counts, across its restarts.
func (o *observer) followMetrics(ctx context.Context, admin string) {
	var before map[string]float64
	for last := false; !last; {
		select {
		case <-ctx.Done():
			last = true
		case <-time.After(scrapeInterval):
		}
		after, err := scrape(admin)
		if err != nil {
			continue
		}
		o.note(func(e *evidence) { e.compare(before, after) })
		before = after
	}
}

var scraper = &http.Client{Timeout: testbed.Patience, Transport: &http.Transport{DisableCompression: true}}

func fetch(admin, path string) (string, error) {
	response, err := scraper.Get("http://" + admin + path)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s answered %s", path, response.Status)
	}
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

// scrape returns each series under its name and labels.
func scrape(admin string) (map[string]float64, error) {
	body, err := fetch(admin, "/metrics")
	if err != nil {
		return nil, err
	}
	series := map[string]float64{}
	for line := range strings.Lines(body) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		if number, err := strconv.ParseFloat(value, 64); err == nil {
			series[name] = number
		}
	}
	return series, nil
}
