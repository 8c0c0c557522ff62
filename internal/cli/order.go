package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

func newOrderCommands() []*cobra.Command {
	return []*cobra.Command{
		orderCommand(plan.OrderRelease, "the server will be readmitted once it answers", &cobra.Command{
			Use:   "release POOL SERVER",
			Short: "Readmit a held server with its data",
			Long: "Readmit a server that is held because the fleet lost track of what was written while it was out.\n" +
				"It keeps its data, so it may serve stale values. Use this when you know that it is empty or up to date.",
			Example: "  cacheproxy release main cache-2 --etcd 127.0.0.1:2379",
			Args:    cobra.ExactArgs(2),
		}),
		orderCommand(plan.OrderFlush, "the server will be emptied and readmitted once it answers", &cobra.Command{
			Use:     "flush POOL SERVER",
			Short:   "Empty a held server and readmit it",
			Long:    "Delete every key of a held server, and then readmit it. A server in service is never flushed.",
			Example: "  cacheproxy flush main cache-2 --etcd 127.0.0.1:2379",
			Args:    cobra.ExactArgs(2),
		}),
		orderCommand(plan.OrderAbandon, "the reshard is being given up", &cobra.Command{
			Use:   "abandon",
			Short: "Give up the reshard under way",
			Long: "Give up a reshard that cannot finish. Before the switch the old table stays in force. After it the\n" +
				"new one does, and keys that have not moved yet read as missing. No key is served stale.",
			Example: "  cacheproxy abandon --config cacheproxy.yaml",
			Args:    cobra.NoArgs,
		}),
	}
}

func orderCommand(kind plan.OrderKind, outcome string, cmd *cobra.Command) *cobra.Command {
	flags := addFleetFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		order := plan.Order{Kind: kind}
		if len(args) > 0 {
			order.Pool, order.Server = args[0], args[1]
		}
		operator, err := flags.connect(cmd.Context())
		if err != nil {
			return err
		}
		defer operator.Close()
		if err := operator.Give(cmd.Context(), order); err != nil {
			return err
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), outcome)
		return err
	}
	return cmd
}
