package overview

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"sync"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	scrapeTimeout  = 3 * time.Second
	maxScrapeSize  = 64 << 20
	maxScrapesOpen = 128
)

// A measurement is what one proxy's admin port says, or why it says nothing.
type measurement struct {
	servers map[plan.ServerName]serverMeasurement
	err     error
}

// serverMeasurement holds totals in one scrape, and rates between two.
type serverMeasurement struct {
	requests, errors float64
	breakerOpen      bool
}

var adminClient = &http.Client{
	Timeout:       scrapeTimeout,
	Transport:     &http.Transport{DisableKeepAlives: true},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// measureAll scrapes each member twice, a window apart.
func measureAll(ctx context.Context, members []plan.Member, window time.Duration) []measurement {
	measurements := make([]measurement, len(members))
	open := make(chan struct{}, maxScrapesOpen)
	var tasks sync.WaitGroup
	for i := range members {
		open <- struct{}{}
		tasks.Go(func() {
			defer func() { <-open }()
			measurements[i].servers, measurements[i].err = measure(ctx, &members[i], window)
		})
	}
	tasks.Wait()
	return measurements
}

func measure(ctx context.Context, member *plan.Member, window time.Duration) (map[plan.ServerName]serverMeasurement, error) {
	address, err := reach(ctx, member)
	if err != nil {
		return nil, err
	}
	started := time.Now()
	before, err := scrape(ctx, address)
	if err != nil {
		return nil, err
	}
	select {
	case <-ctx.Done():
	case <-time.After(window):
	}
	seconds := time.Since(started).Seconds()
	servers, err := scrape(ctx, address)
	for name, now := range servers {
		now.requests = max(now.requests-before[name].requests, 0) / seconds
		now.errors = max(now.errors-before[name].errors, 0) / seconds
		servers[name] = now
	}
	return servers, err
}

var errOtherLoopback = errors.New("its admin port is on another host's loopback")

// reach returns the address of a member's admin port as seen from this host.
func reach(ctx context.Context, member *plan.Member) (string, error) {
	host, port, err := net.SplitHostPort(member.Admin)
	if err != nil {
		return "", errors.New("its record has no admin address")
	}
	ip, _ := netip.ParseAddr(host) // a name is neither of the cases below
	everywhere, loopback := host == "" || ip.IsUnspecified(), host == "localhost" || ip.IsLoopback()
	own, _ := os.Hostname()
	switch {
	case !everywhere && !loopback:
		return member.Admin, nil
	case member.Host != own && loopback:
		return "", errOtherLoopback
	case member.Host != own:
		return net.JoinHostPort(member.Host, port), nil
	case everywhere:
		host = "localhost"
	}
	// Containers and cloned machines share host names, so ask who answers.
	address := net.JoinHostPort(host, port)
	var status struct{ ID string }
	err = fetch(ctx, address, "/v1/status", func(body io.Reader) error { return json.NewDecoder(body).Decode(&status) })
	if err == nil && status.ID != member.ID {
		err = errOtherLoopback
	}
	return address, err
}

func fetch(ctx context.Context, address, path string, read func(io.Reader) error) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+path, nil)
	if err != nil {
		return err
	}
	response, err := adminClient.Do(request)
	if err != nil {
		return fmt.Errorf("its admin port does not answer: %w", errors.Unwrap(err))
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s gave status %d", path, response.StatusCode)
	}
	return read(http.MaxBytesReader(nil, response.Body, maxScrapeSize))
}

func scrape(ctx context.Context, address string) (map[plan.ServerName]serverMeasurement, error) {
	var families map[string]*dto.MetricFamily
	err := fetch(ctx, address, "/metrics", func(body io.Reader) (err error) {
		parser := expfmt.NewTextParser(model.UTF8Validation)
		families, err = parser.TextToMetricFamilies(body)
		return err
	})
	if err != nil {
		return nil, err
	}
	// Other families also name servers that the proxy has no news of.
	loads := admin.LoadsOf([]*dto.MetricFamily{
		families["cacheproxy_server_requests_total"], families["cacheproxy_server_errors_total"], families["cacheproxy_server_breaker_open"],
	})
	servers := map[plan.ServerName]serverMeasurement{}
	for pool, poolLoad := range loads {
		for server, load := range poolLoad.Servers {
			servers[plan.ServerName{Pool: pool, Server: server}] = serverMeasurement{load.Requests, load.Errors, load.BreakerOpen}
		}
	}
	return servers, nil
}
