package overview

import (
	"context"
	"encoding/json"
	"io"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

// A measurement is what one proxy's admin port says, or why it says nothing.
type measurement struct {
	servers map[plan.ServerName]admin.Load // with rates for Requests and Errors
	err     error
}

// measureAll scrapes each member twice, a window apart.
func measureAll(ctx context.Context, members []plan.Member, window time.Duration) []measurement {
	measurements := make([]measurement, len(members))
	var tasks errgroup.Group
	tasks.SetLimit(admin.MaxFetches)
	for i := range members {
		tasks.Go(func() error {
			measurements[i].servers, measurements[i].err = measure(ctx, &members[i], window)
			return nil
		})
	}
	_ = tasks.Wait()
	return measurements
}

func measure(ctx context.Context, member *plan.Member, window time.Duration) (map[plan.ServerName]admin.Load, error) {
	address, err := adminAddress(ctx, member)
	if err != nil {
		return nil, err
	}
	started := time.Now()
	before, err := Scrape(ctx, address)
	if err != nil {
		return nil, err
	}
	wakeup.Sleep(ctx, window)
	seconds := time.Since(started).Seconds()
	servers, err := Scrape(ctx, address)
	for name, now := range servers {
		now.Requests = max(now.Requests-before[name].Requests, 0) / seconds
		now.Errors = max(now.Errors-before[name].Errors, 0) / seconds
		servers[name] = now
	}
	return servers, err
}

// adminAddress returns the address of a member's admin port as seen from this host.
func adminAddress(ctx context.Context, member *plan.Member) (string, error) {
	address, local, err := admin.AddressOf(member)
	if !local {
		return address, err
	}
	var status struct{ ID string }
	err = admin.Fetch(ctx, address, "/v1/status", nil, func(body io.Reader) error { return json.NewDecoder(body).Decode(&status) })
	if err == nil && status.ID != member.ID {
		err = admin.ErrOtherLoopback
	}
	return address, err
}

// Scrape returns each server's counters from the admin port of one proxy.
func Scrape(ctx context.Context, address string) (map[plan.ServerName]admin.Load, error) {
	var families map[string]*dto.MetricFamily
	err := admin.Fetch(ctx, address, "/metrics", nil, func(body io.Reader) (err error) {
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
	servers := map[plan.ServerName]admin.Load{}
	for pool, poolLoad := range loads {
		for server, load := range poolLoad.Servers {
			servers[plan.ServerName{Pool: pool, Server: server}] = *load
		}
	}
	return servers, nil
}
