package cli

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/overview"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
)

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the proxies, their plan, and the servers' health and load",
		Long: "Show the fleet as etcd has it. Load and circuit breakers come from the proxies' admin ports;\n" +
			"a proxy whose port cannot be reached from here is left out of those, and the output says so.",
		Example:           "  cacheproxy status --config cacheproxy.yaml\n  cacheproxy status --etcd 127.0.0.1:2379 --json --check",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	flags, asJSON := addFleetFlags(cmd), addJSONFlag(cmd)
	window := cmd.Flags().Duration("window", time.Second, "measure load over this `DURATION`; 0 asks only etcd")
	strict := cmd.Flags().Bool("check", false, "exit 6 if there is a problem")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return flags.withSurvey(cmd.Context(), func(_ *etcd.Operator, survey fleet.Survey) error {
			status := overview.StatusOf(cmd.Context(), survey, *window)
			if err := show(cmd, status, *asJSON); err != nil || !*strict || len(status.Problems) == 0 {
				return err
			}
			return fmt.Errorf("%w: %s", errCheck, status.Problems[0])
		})
	}
	return cmd
}

func newHotKeysCommand() *cobra.Command {
	const shortestInterval = 100 * time.Millisecond
	cmd := &cobra.Command{
		Use:               "hotkeys",
		Short:             "List the fleet's hot keys and their copies",
		Long:              "List the hot and pinned keys, busiest first, with their rates over the whole fleet.",
		Example:           "  cacheproxy hotkeys --config cacheproxy.yaml --watch\n  cacheproxy hotkeys --etcd 127.0.0.1:2379 --pool main --json",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	flags, asJSON := addFleetFlags(cmd), addJSONFlag(cmd)
	pool := cmd.Flags().String("pool", "", "only the keys of the pool with this `NAME`")
	watch := cmd.Flags().BoolP("watch", "w", false, "keep showing them until interrupted; with --json, one array a line")
	interval := cmd.Flags().Duration("interval", time.Second, "the `DURATION` between two readings of --watch")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *interval < shortestInterval {
			return fmt.Errorf("%w: --interval must be at least %v", errUsage, shortestInterval)
		}
		return flags.withSurvey(cmd.Context(), func(operator *etcd.Operator, survey fleet.Survey) error {
			if err := overview.CheckPool(survey, *pool); err != nil {
				return err
			}
			if !*watch {
				return show(cmd, overview.HotKeysOf(survey, *pool), *asJSON)
			}
			ctx, stop := untilInterrupted(cmd.Context())
			defer stop()
			w := overview.Watch{Pool: *pool, Interval: *interval, JSON: *asJSON, Out: cmd.OutOrStdout(), Errors: cmd.ErrOrStderr()}
			return w.Run(ctx, operator)
		})
	}
	return cmd
}
