// Package admin serves a proxy's read-only HTTP endpoints: health, readiness,
// status, hot keys, metrics and the status page.
package admin

import (
	"fmt"
	"net/http"
	"net/http/pprof"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/top"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// Options say what a server reports on.
type Options struct {
	Fleet fleet.Node
	// View is the plan in force with the topology filled in, or nil.
	View func() *plan.View
	// Ready returns why the proxy should get no traffic, or nil.
	Ready    func() error
	DataPath prometheus.Collector
	Top      *top.Tracker
	Log      *zap.Logger
	// DroppedLogLines counts those past the log's rate limit.
	DroppedLogLines func() uint64
	// HideKeys keeps the names of keys out of every answer.
	HideKeys bool
	Pprof    bool
	// Trusting shows key names and profiles to every reader. Otherwise they are for
	// Login, which may be nil.
	Trusting bool
	Login    *config.AdminLogin
}

// NewServer returns a server for the caller to run on a listener.
func NewServer(o Options) *http.Server {
	errorLog := zap.NewStdLog(o.Log)
	layouts := &layouts{}
	registry := prometheus.NewRegistry()
	registry.MustRegister(o.DataPath, collector{o, layouts}, collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	mux := http.NewServeMux()
	guard := &guard{Options: o, started: time.Now()}
	addPage(mux, guard, layouts)
	mux.HandleFunc("GET /login", guard.private(serveLogin))
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorLog: errorLog, MaxRequestsInFlight: 16}))
	mux.HandleFunc("GET /v1/status", guard.handler(Options.serveStatus))
	mux.HandleFunc("GET /v1/hotkeys", guard.handler(Options.serveHotKeys))
	mux.HandleFunc("GET /v1/top", guard.handler((&tops{fleets: map[topView]keptTop{}}).serve))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := o.Ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	if o.Pprof {
		mux.HandleFunc("GET /debug/pprof/", guard.private(pprof.Index))
		mux.HandleFunc("GET /debug/pprof/profile", guard.private(pprof.Profile))
		mux.HandleFunc("GET /debug/pprof/trace", guard.private(pprof.Trace))
	} else {
		mux.HandleFunc("GET /debug/pprof/", func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "profiling is off; set pprof: true in the process file", http.StatusNotFound)
		})
	}
	return &http.Server{
		Handler:        mux,
		ErrorLog:       errorLog,
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   30 * time.Second,
		IdleTimeout:    2 * time.Minute,
		MaxHeaderBytes: 64 << 10,
	}
}
