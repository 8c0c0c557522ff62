package invalidator

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
)

var (
	isFollowing  = stats.Gauge("invalidator_following", "1 on the invalidator that follows the log.")
	isStandingBy = stats.Gauge("invalidator_standing_by", "1 on an invalidator that waits for another to stop.")
	lag          = stats.Gauge("invalidator_lag_seconds", "Age of the oldest change that is read and not yet deleted, or how long the log has been out of reach.")
	retainedLog  = stats.Gauge("invalidator_retained_log_bytes", "Log that the database must keep for the invalidator.")
	problemCount = stats.Gauge("invalidator_problems", "Settings and tables that must change; /readyz lists them.")
	staleTables  = stats.Gauge("invalidator_stale", "1 while a table has a gap that nobody has acknowledged.", "table")
	gapCount     = stats.Counter("invalidator_gaps_total", "Changes whose keys were not known, such as a TRUNCATE.", "table")
	rowCount     = stats.Counter("invalidator_rows_total", "Changed rows of the configured tables.")
	deleteCount  = stats.Counter("invalidator_deletes_total", "Deletes that the proxy acknowledged.")
	failureCount = stats.Counter("invalidator_delete_failures_total", "Deletes that failed, and are tried again.")
	skippedCount = stats.Counter("invalidator_keys_skipped_total", "Keys passed over as too long for the protocol, or reserved.")
	restartCount = stats.Counter("invalidator_reconnects_total", "Times that the connection to the database failed.")
	deleteDelay  = stats.Durations("invalidator_delay_seconds", "From a commit, by the database's clock, to its deletes; for the oldest of each batch.")
)

// Describe lists nothing, because a gap can name a table that is no longer configured.
func (*status) Describe(chan<- *prometheus.Desc) {}

func (s *status) Collect(out chan<- prometheus.Metric) {
	sheet := stats.NewSheet()
	s.fill(sheet)
	sheet.Collect(out)
}

func (s *status) fill(sheet *stats.Sheet) {
	defer s.lock()()
	flag := map[bool]float64{true: 1}
	sheet.Add(isFollowing, flag[s.phase == following])
	sheet.Add(isStandingBy, flag[s.phase == standingBy])
	if sheet.Add(lag, 0); !s.waitingSince.IsZero() {
		sheet.Add(lag, max(0, time.Since(s.waitingSince).Seconds()))
	}
	sheet.Add(retainedLog, float64(s.retained.Load()))
	sheet.Add(problemCount, float64(len(s.findings.Partial)))
	for name, table := range s.tables {
		sheet.Add(gapCount, float64(table.gaps), name)
		sheet.Add(staleTables, 0, name)
	}
	for name := range s.gaps {
		sheet.Add(staleTables, 1, name)
	}
	sheet.Add(rowCount, float64(s.rows.Load()))
	sheet.Add(deleteCount, float64(s.deletes))
	sheet.Add(failureCount, float64(s.failures))
	sheet.Add(skippedCount, float64(s.skipped))
	sheet.Add(restartCount, float64(s.restarts))
	sheet.AddHistogram(deleteDelay, &s.delay)
}

func serveAdmin(address string, s *status, log *zap.Logger) (stop func(), err error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("admin: %w", err)
	}
	errorLog := zap.NewStdLog(log)
	registry := prometheus.NewRegistry()
	registry.MustRegister(s, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorLog: errorLog, MaxRequestsInFlight: 16}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		unlock := s.lock()
		objections := s.objections()
		if unlock(); len(objections) > 0 {
			http.Error(w, strings.Join(objections, "\n"), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	server := &http.Server{Handler: mux, ErrorLog: errorLog, MaxHeaderBytes: 16 << 10,
		ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute}
	go func() { _ = server.Serve(listener) }() // ends only by stop
	log.Info("serving metrics", zap.Stringer("admin", listener.Addr()))
	return func() { _ = server.Close() }, nil
}
