package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/daemon"
)

func newServeCommand() *cobra.Command {
	var path string
	cmd := &cobra.Command{
		Use:   "serve --config FILE",
		Short: "Run the proxy",
		Long: "Run the proxy. SIGTERM or SIGINT drains and stops it, and a second one stops it at once.\n" +
			"SIGHUP reads the routing_file again. SIGUSR2 restarts it from the program and the process\n" +
			"file now on disk, without closing its sockets.",
		Example: "  cacheproxy serve --config /etc/cacheproxy/cacheproxy.yaml",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if path == "" {
				return fmt.Errorf("%w: serve needs --config FILE", errUsage)
			}
			return serve(cmd.Context(), path)
		},
	}
	cmd.Flags().StringVarP(&path, "config", "c", "", "the process `FILE`")
	return cmd
}

func serve(ctx context.Context, path string) error {
	cfg, err := config.Load(path)
	if err != nil {
		return err
	}
	log, err := newServeLogger(cfg.LogLevel)
	if err != nil {
		return err
	}
	ctx, stop := untilInterrupted(ctx)
	defer stop()
	restart := make(chan os.Signal, 1)
	signal.Notify(restart, syscall.SIGUSR2)
	return daemon.Run(ctx, cfg, restart, log)
}

// newServeLogger writes JSON lines to standard error, unbuffered.
func newServeLogger(level string) (*zap.Logger, error) {
	settings := zap.NewProductionConfig()
	settings.Sampling = nil // the daemon limits the rate
	settings.DisableCaller, settings.DisableStacktrace = true, true
	settings.EncoderConfig.EncodeTime = zapcore.ISO8601TimeEncoder
	settings.EncoderConfig.EncodeDuration = zapcore.StringDurationEncoder
	if err := settings.Level.UnmarshalText([]byte(level)); err != nil {
		return nil, err
	}
	return settings.Build()
}

func newDemoCommand() *cobra.Command {
	var addresses demo.Addresses
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run etcd, backends and a proxy on this machine, and show what to try",
		Long: "Run the installed etcd, redis-server and memcached with a proxy in front, and print\n" +
			"the lines to paste to try them. A default port that is taken gives way to a free one.",
		Example: "  cacheproxy demo\n  cacheproxy demo --redis 127.0.0.1:7380",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			log, err := newServeLogger("warn")
			if err != nil {
				return err
			}
			// SIGHUP too: a closed terminal must not leave servers running.
			ctx, stop := untilInterrupted(cmd.Context(), syscall.SIGHUP)
			defer stop()
			return demo.Run(ctx, addresses, cmd.OutOrStdout(), log)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&addresses.Redis, "redis", "", "`HOST:PORT` for Redis clients (default "+demo.Defaults.Redis+")")
	flags.StringVar(&addresses.Memcached, "memcached", "", "`HOST:PORT` for memcached clients (default "+demo.Defaults.Memcached+")")
	flags.StringVar(&addresses.Admin, "admin", "", "`HOST:PORT` for metrics and status (default "+demo.Defaults.Admin+")")
	flags.StringVar(&addresses.Etcd, "etcd", "", "`HOST:PORT` for etcd (default "+demo.Defaults.Etcd+")")
	cmd.AddCommand(newViralCommand(), newZoneCommand())
	return cmd
}

func newZoneCommand() *cobra.Command {
	var etcd string
	cmd := &cobra.Command{
		Use:   "zone",
		Short: "Have a running demo lose a zone of memcached servers, and watch the hit ratio",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return demo.Zone(cmd.Context(), etcd, cmd.OutOrStdout())
		},
	}
	cmd.Flags().StringVar(&etcd, "etcd", demo.Defaults.Etcd, "the demo's loopback `IP:PORT` for etcd")
	return cmd
}

func newViralCommand() *cobra.Command {
	var redis, admin string
	cmd := &cobra.Command{
		Use:   "viral",
		Short: "Make one key of a running demo go viral, and watch the servers even out",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return demo.Viral(cmd.Context(), redis, admin, cmd.OutOrStdout())
		},
	}
	cmd.Flags().StringVar(&redis, "redis", "", "the demo's loopback `IP:PORT` for Redis clients")
	cmd.Flags().StringVar(&admin, "admin", "", "the demo's loopback `IP:PORT` for metrics")
	cobra.CheckErr(errors.Join(cmd.MarkFlagRequired("redis"), cmd.MarkFlagRequired("admin")))
	return cmd
}
