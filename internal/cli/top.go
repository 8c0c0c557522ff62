package cli

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/overview"
	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
)

func newTopCommand() *cobra.Command {
	const shortestInterval = 100 * time.Millisecond
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Show what is in the cache: prefixes, big values, hot keys and clients",
		Long: "Show the whole fleet's traffic by key prefix, the biggest values, the hottest keys and the busiest clients.\n" +
			"The figures are estimates, read from the proxies' admin ports with the admin_login of --config if it has one.\n" +
			"On a terminal it redraws until interrupted; otherwise it prints once.",
		Example:           "  cacheproxy top --config cacheproxy.yaml\n  cacheproxy top --pool main --sort misses\n  cacheproxy top --admin 127.0.0.1:9150 --json",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	flags, asJSON := addFleetFlags(cmd), addJSONFlag(cmd)
	var reader admin.TopReader
	var screen overview.TopScreen
	addresses := cmd.Flags().StringSlice("admin", nil, "ask the admin port at `HOST:PORT`, or several with commas, and not etcd")
	once := cmd.Flags().Bool("once", false, "print once, even on a terminal")
	cmd.Flags().StringVar(&reader.Pool, "pool", "", "only the pool with this `NAME`")
	cmd.Flags().StringVar(&screen.Order, "sort", overview.TopOrders[0], "list prefixes and clients by this `FIGURE`: "+strings.Join(overview.TopOrders, ", "))
	cmd.Flags().IntVar(&screen.Rows, "rows", 0, "show `N` rows of each table; by default 20, or as many as fit")
	cmd.Flags().DurationVar(&screen.Interval, "interval", 2*time.Second, "the `DURATION` between two readings")
	cmd.MarkFlagsMutuallyExclusive("admin", "etcd")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		switch {
		case screen.Interval < shortestInterval:
			return fmt.Errorf("%w: --interval must be at least %v", errUsage, shortestInterval)
		case !slices.Contains(overview.TopOrders, screen.Order):
			return fmt.Errorf("%w: --sort takes %s", errUsage, strings.Join(overview.TopOrders, ", "))
		case screen.Rows < 0:
			return fmt.Errorf("%w: --rows must not be negative", errUsage)
		}
		for _, address := range *addresses {
			if _, _, err := net.SplitHostPort(address); err != nil || strings.Contains(address, "/") {
				return fmt.Errorf("%w: --admin takes HOST:PORT, not %q", errUsage, address)
			}
		}
		if err := readTopConfig(flags.configPath, &reader, addresses); err != nil {
			return err
		}
		run := func(read overview.TopSource) error {
			if screen.Out = cmd.OutOrStdout(); *once || *asJSON || !terminal.Is(screen.Out) {
				return screen.Print(cmd.Context(), read, *asJSON)
			}
			ctx, stop := untilInterrupted(cmd.Context())
			defer stop()
			return screen.Run(ctx, read)
		}
		if len(*addresses) > 0 {
			return run(overview.TopAt(reader, *addresses))
		}
		return flags.withSurvey(cmd.Context(), func(operator *etcd.Operator, survey fleet.Survey) error {
			if err := overview.CheckPool(survey, reader.Pool); err != nil {
				return err
			}
			return run(overview.TopOfFleet(reader, survey, operator))
		})
	}
	return cmd
}

// readTopConfig takes a process file's login, and its admin address if it has no fleet.
func readTopConfig(path string, reader *admin.TopReader, addresses *[]string) error {
	if path == "" {
		return nil
	}
	cfg, err := config.Load(path)
	if err != nil {
		return err
	}
	if cfg.Etcd == nil && len(*addresses) == 0 {
		*addresses = []string{cfg.Admin}
	}
	if reader.Login = cfg.AdminLogin; reader.Login != nil {
		if reader.Login.Password, err = reader.Login.Open(nil); err != nil {
			return fmt.Errorf("admin_login: %w", err)
		}
	}
	return nil
}
