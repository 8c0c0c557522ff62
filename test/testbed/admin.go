package testbed

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

var adminClient = &http.Client{Timeout: Patience, Transport: &http.Transport{DisableKeepAlives: true, DisableCompression: true}}

// Get fetches a path from the admin address.
func (p *Proxy) Get(path string) (code int, body string) {
	p.t.Helper()
	return get(p.t, p.Admin, path)
}

func get(t testing.TB, addr, path string) (code int, body string) {
	t.Helper()
	resp, err := adminClient.Get("http://" + addr + path)
	must(t, err)
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	must(t, err)
	return resp.StatusCode, string(data)
}

// Status is the part of /v1/status that every proxy gives.
type Status struct {
	RoutingRevision int64  `json:"routing_revision"`
	Settled         bool   `json:"settled"`
	RoutingError    string `json:"routing_error"`
}

// Status fetches /v1/status.
func (p *Proxy) Status() Status {
	p.t.Helper()
	var status Status
	must(p.t, json.Unmarshal([]byte(p.StatusText()), &status))
	return status
}

// StatusText fetches all of /v1/status.
func (p *Proxy) StatusText() string {
	p.t.Helper()
	_, body := p.Get("/v1/status")
	return body
}

// AwaitRevision waits until the proxy has settled on a routing revision.
func (p *Proxy) AwaitRevision(revision int64) {
	p.t.Helper()
	Eventually(p.t, fmt.Sprint("the proxy to settle on revision ", revision), func() bool {
		status := p.Status()
		return status.RoutingRevision == revision && status.Settled
	})
}

// Metric sums the series of a metric that have all the labels, each given as
// "name=value". A histogram gives its count, and no series gives 0.
func (p *Proxy) Metric(name string, labels ...string) float64 {
	p.t.Helper()
	return metric(p.t, p.Admin, name, labels...)
}

// Calls is how many times etcd has been called by a gRPC method.
func (e *EtcdServer) Calls(method string) float64 {
	e.t.Helper()
	return metric(e.t, e.Addr, "grpc_server_started_total", "grpc_method="+method)
}

func metric(t testing.TB, addr, name string, labels ...string) float64 {
	t.Helper()
	code, body := get(t, addr, "/metrics")
	if code != http.StatusOK {
		t.Fatalf("/metrics gave %d: %.300s", code, body)
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(family(body, name)))
	must(t, err)
	var sum float64
	for _, series := range families[name].GetMetric() {
		if hasLabels(series, labels) {
			sum += series.GetCounter().GetValue() + series.GetGauge().GetValue() + float64(series.GetHistogram().GetSampleCount())
		}
	}
	return sum
}

// family cuts one metric out of a page. Tests poll, and parsing the whole page
// costs more than serving it.
func family(page, name string) string {
	start := strings.Index(page, "# TYPE "+name+" ")
	if start < 0 {
		return ""
	}
	page = page[start:]
	if end := strings.Index(page, "\n#"); end >= 0 {
		return page[:end+1]
	}
	return page
}

// AwaitMetric waits until Metric gives the wanted value.
func (p *Proxy) AwaitMetric(want float64, name string, labels ...string) {
	p.t.Helper()
	var got float64
	defer func() {
		if got != want {
			p.t.Logf("%s%v was last %v", name, labels, got)
		}
	}()
	Eventually(p.t, fmt.Sprintf("%s%v to be %v", name, labels, want), func() bool {
		got = p.Metric(name, labels...)
		return got == want
	})
}

// UntilGrown repeats an action until a metric has grown by so much.
func (p *Proxy) UntilGrown(name string, by float64, act func()) {
	p.t.Helper()
	want := p.Metric(name) + by
	Eventually(p.t, name+" to grow", func() bool {
		act()
		return p.Metric(name) >= want
	})
}

func hasLabels(series *dto.Metric, labels []string) bool {
	for _, label := range labels {
		if !slices.ContainsFunc(series.GetLabel(), func(l *dto.LabelPair) bool { return l.GetName()+"="+l.GetValue() == label }) {
			return false
		}
	}
	return true
}

// Metric is Proxy.Metric for etcd's own.
func (e *EtcdServer) Metric(name string, labels ...string) float64 {
	e.t.Helper()
	return metric(e.t, e.Addr, name, labels...)
}
