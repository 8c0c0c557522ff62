//go:build monitoring

package monitoring

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/api"
	prometheus "github.com/prometheus/client_golang/api/prometheus/v1"
	"github.com/prometheus/common/model"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const rules = "../../deploy/prometheus/alerts.yml"

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

func run(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, out)
	}
}

func TestEachAlertIsTestedAndInTheRunbook(t *testing.T) {
	t.Parallel()
	const cases = "../../deploy/prometheus/alerts_test.yml"
	run(t, exec.Command("promtool", "test", "rules", cases))
	alerts := strings.Split(read(t, rules), "- alert: ")[1:]
	if entries := strings.Count(read(t, "../../docs/runbook.md"), "\n## "); entries != len(alerts) {
		t.Errorf("the runbook has %d entries for %d alerts", entries, len(alerts))
	}
	for _, rule := range alerts {
		name := strings.Fields(rule)[0]
		if !strings.Contains(rule, "docs/runbook.md#"+strings.ToLower(name)+"\n") || !strings.Contains(read(t, "../../docs/runbook.md"), "\n## "+name+"\n") {
			t.Errorf("%s does not link to an entry of its own", name)
		}
		if !strings.Contains(read(t, cases), `alertname="`+name+`"`) {
			t.Errorf("no case fires %s", name)
		}
	}
}

// startBusyDemo returns the admin address of a demo that has traffic and a near
// cache, and has moved keys.
func startBusyDemo(t *testing.T) (admin string) {
	admin, redis, etcd, tmp := testbed.FreeAddr(t), testbed.FreeAddr(t), testbed.FreeAddr(t), t.TempDir()
	memcached := testbed.FreeAddr(t)
	testbed.StartChecked(t, localserver.Spec{
		Program: testbed.Binary(t),
		Args:    []string{"demo", "--redis", redis, "--admin", admin, "--memcached", memcached, "--etcd", etcd},
		Env:     []string{"TMPDIR=" + tmp, "GORACE=atexit_sleep_ms=0"},
		Ready:   localserver.ServesOK("http://" + admin + "/readyz"),
	})
	store(t, redis, 100)
	repeat(t, redis, forKeys(120, "GET"))
	repeat(t, memcached, "set item 0 0 1\r\nv\r\nget item\r\nget user:1:name\r\n")

	found, err := filepath.Glob(tmp + "/*/routing-grown.yaml")
	if err != nil || len(found) != 1 {
		t.Fatalf("the demo's second document: %v, %v", found, err)
	}
	// An edit that moves keys may not also add a namespace.
	for _, setting := range []string{"near_cache: {ttl: 1s}", `namespaces: [{pattern: "user:*:"}]`} {
		must(t, os.WriteFile(found[0], []byte(read(t, found[0])+"    "+setting+"\n"), 0o600))
		run(t, exec.Command(testbed.Binary(t), "apply", found[0], "--etcd", etcd, "--wait"))
	}
	return admin
}

func startPrometheus(t *testing.T, target string) prometheus.API {
	addr, dir := testbed.FreeAddr(t), t.TempDir()
	config := fmt.Sprintf("scrape_configs: [{job_name: cacheproxy, scrape_interval: 250ms, static_configs: [{targets: [%q]}]}]", target)
	must(t, os.WriteFile(dir+"/prometheus.yml", []byte(config), 0o600))
	testbed.Start(t, localserver.Spec{
		Program: "prometheus",
		Args:    []string{"--config.file", dir + "/prometheus.yml", "--storage.tsdb.path", "data", "--web.listen-address", addr},
		Ready:   localserver.ServesOK("http://" + addr + "/-/ready"),
	})
	client, err := api.NewClient(api.Config{Address: "http://" + addr})
	must(t, err)
	return prometheus.NewAPI(client)
}

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels     []struct{ Targets []struct{ Expr string } }
		Templating struct {
			List []struct{ Type, Query string }
		}
	}
	must(t, json.Unmarshal([]byte(read(t, "../../deploy/grafana/dashboard.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	labelValues := regexp.MustCompile(`^label_values\((.+), (\w+)\)$`)
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			queries = append(queries, labelValues.ReplaceAllString(variable.Query, "count by ($2) ($1)"))
		}
	}
	if len(queries) == 0 {
		t.Fatal("the dashboard has no queries")
	}
	return queries
}

func TestDemoFeedsEveryDashboardQuery(t *testing.T) {
	t.Parallel()
	admin := startBusyDemo(t)
	server := startPrometheus(t, admin)
	variables := strings.NewReplacer("$job", "cacheproxy", "$instance", admin, "$pool", "main|pages", "$__rate_interval", "5s")
	for _, query := range dashboardQueries(t) {
		testbed.Eventually(t, "data from "+query, func() bool {
			value, _, _, err := server.Query(t.Context(), variables.Replace(query), time.Now())
			must(t, err)
			// NaN, from dividing by no traffic, is no data.
			return slices.ContainsFunc(value.(model.Vector), func(s *model.Sample) bool { return s.Value >= 0 })
		})
	}

	// The alerts' own tests use made-up series, so they would not notice a renamed metric.
	for _, name := range regexp.MustCompile(`[^:]cacheproxy_(\w+)`).FindAllStringSubmatch(read(t, rules), -1) {
		if !strings.Contains(read(t, "../../docs/metrics.md"), "| `"+strings.TrimSuffix(name[1], "_bucket")+"` |") {
			t.Errorf("an alert uses %s, which is no metric", name[1])
		}
	}

	page, err := http.Get("http://" + admin + "/metrics")
	must(t, err)
	defer page.Body.Close()
	lint := exec.Command("promtool", "check", "metrics")
	lint.Stdin = page.Body
	run(t, lint)
}
