package chaos

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	library "github.com/cacheproxy/cacheproxy/client"
	"github.com/cacheproxy/cacheproxy/internal/config"
)

// hostLibrary is what this program does when it is started in a proxy's place. It is an
// application that embeds a member, in a process of its own so that faults can kill or
// pause it. The run's clients are elsewhere, so it carries their bytes to its dialer.
func hostLibrary(processFile string) error {
	cfg, err := config.Load(processFile)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()

	var joined atomic.Pointer[library.Member]
	registry, admin := prometheus.NewRegistry(), http.NewServeMux()
	registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{})) // shows a restart
	admin.Handle("/metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	admin.HandleFunc("/healthz", func(http.ResponseWriter, *http.Request) {})
	admin.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		if member := joined.Load(); member == nil || member.Ready() != nil {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	go func() {
		panic((&http.Server{Addr: cfg.Admin, Handler: admin, ReadHeaderTimeout: time.Minute}).ListenAndServe())
	}()

	listener := cfg.Listeners[0]
	member, err := library.Join(ctx, library.Config{
		Etcd:  library.Etcd{Endpoints: cfg.Etcd.Endpoints, Prefix: cfg.Etcd.Prefix, LeaseTTL: cfg.Etcd.LeaseTTL},
		Pools: []library.Pool{{Name: listener.Pool, Protocol: library.Protocol(listener.Protocol)}},
		Zone:  cfg.Zone, Loops: cfg.Threads, Logger: slog.New(slog.NewJSONHandler(os.Stderr, nil)), Registerer: registry,
	})
	if err != nil {
		return err
	}
	var carrying sync.WaitGroup
	defer carrying.Wait()
	defer member.Close()
	socket, err := new(net.ListenConfig).Listen(ctx, "tcp", listener.Address)
	if err != nil {
		return err
	}
	joined.Store(member)
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	for dial := member.Dialer(listener.Pool); ; {
		outer, err := socket.Accept()
		if err != nil {
			return context.Cause(ctx)
		}
		carrying.Go(func() {
			defer outer.Close()
			if inner, err := dial(ctx, "", ""); err == nil {
				go func() {
					_, _ = io.Copy(inner, outer)
					_ = inner.Close()
				}()
				_, _ = io.Copy(outer, inner)
			}
		})
	}
}
