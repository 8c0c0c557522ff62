package cli

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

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
