package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

func newRebalanceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rebalance ROUTING --pool NAME",
		Short: "Even out a pool's slots by the fewest moves",
		Long: "Print the routing document with one pool's slots shared out by weight, moving the fewest.\n" +
			"A server that you have added needs no slots yet, and a removed one's are shared among the rest.",
		Example: "  cacheproxy rebalance routing.yaml --pool sessions > balanced.yaml\n" +
			"  cacheproxy rebalance routing.yaml --pool sessions | cacheproxy plan - --config cacheproxy.yaml",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeDocument,
	}
	pool := cmd.Flags().String("pool", "", "the `NAME` of a pool with placement: slots")
	cobra.CheckErr(errors.Join(cmd.MarkFlagRequired("pool"),
		cmd.RegisterFlagCompletionFunc("pool", func(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			return completePools(append(args, "")[0])
		})))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		draft, err := readDraft(cmd, args[0])
		if err != nil {
			return err
		}
		balanced, moved, err := routing.Rebalance([]byte(draft.Text), *pool)
		if err != nil {
			return fmt.Errorf("%s: %w", draft.Name, err)
		}
		if _, err := cmd.OutOrStdout().Write(balanced); err != nil {
			return err
		}
		fmt.Fprintf(cmd.ErrOrStderr(), "%d of %d slots move (%s).\n", moved, placement.SlotCount, terminal.Percent(float64(moved)/placement.SlotCount))
		return nil
	}
	return cmd
}
