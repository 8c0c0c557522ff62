package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// newOrderCommands returns the commands that overrule the fleet where it waits.
func newOrderCommands() []*cobra.Command {
	return []*cobra.Command{
		orderCommand(give(plan.OrderRelease), "the server will be readmitted once it answers", &cobra.Command{
			Use:   "release POOL SERVER",
			Short: "Readmit a held server with its data",
			Long: "Readmit a server that is held because the fleet lost track of what was written while it was out.\n" +
				"It keeps its data, so it may serve stale values. Use this when you know that it is empty or up to date.",
			Example: "  cacheproxy release main cache-2 --etcd 127.0.0.1:2379",
			Args:    cobra.ExactArgs(2),
		}),
		orderCommand(give(plan.OrderFlush), "the server will be emptied and readmitted once it answers", &cobra.Command{
			Use:     "flush POOL SERVER",
			Short:   "Empty a held server and readmit it",
			Long:    "Delete every key of a held server, and then readmit it. A server in service is never flushed.",
			Example: "  cacheproxy flush main cache-2 --etcd 127.0.0.1:2379",
			Args:    cobra.ExactArgs(2),
		}),
		orderCommand(give(plan.OrderAbandon), "the reshard is being given up", &cobra.Command{
			Use:   "abandon",
			Short: "Give up the reshard under way",
			Long: "Give up a reshard that cannot finish. Before the switch, the old routing stays in force with every key.\n" +
				"After it, the new routing stays, and the fleet stops waiting to delete the moved keys from their old servers.",
			Example: "  cacheproxy abandon --config cacheproxy.yaml",
			Args:    cobra.NoArgs,
		}),
		orderCommand(accept, "the pool will take the servers that DNS lists", &cobra.Command{
			Use:   "accept POOL",
			Short: "Accept an answer from DNS that drops over half of a pool",
			Long: "Let a pool that uses discovery reshard to the answer that status shows as waiting.\n" +
				"It holds for that answer only. The keys of dropped servers that no longer answer are lost.",
			Example: "  cacheproxy accept main --etcd 127.0.0.1:2379",
			Args:    cobra.ExactArgs(1),
		}),
		orderCommand(forget, "the fleet no longer waits for the proxy", &cobra.Command{
			Use:   "forget PROXY",
			Short: "Stop waiting for a proxy that vanished",
			Long: "Let the fleet move on without a proxy that lost its lease, when too few servers are left to take the\n" +
				"stamp that would stop it. Be sure that it is not running: if it is, it may serve stale values.",
			Example: "  cacheproxy forget web-3-k2j4n5m6p7 --etcd 127.0.0.1:2379",
			Args:    cobra.ExactArgs(1),
		}),
	}
}

// An action is what one of those commands does with its arguments.
type action func(ctx context.Context, operator *etcd.Operator, args []string) error

// orderCommand has cmd run act, and print outcome if that succeeds.
func orderCommand(act action, outcome string, cmd *cobra.Command) *cobra.Command {
	flags := addFleetFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return flags.withOperator(cmd.Context(), func(operator *etcd.Operator) error {
			if err := act(cmd.Context(), operator, args); err != nil {
				return err
			}
			return printText(cmd, outcome+"\n")
		})
	}
	return cmd
}

func give(kind plan.OrderKind) action {
	return func(ctx context.Context, operator *etcd.Operator, args []string) error {
		order := plan.Order{Kind: kind}
		if len(args) > 0 {
			order.Pool, order.Server = args[0], args[1]
		}
		return operator.Give(ctx, order)
	}
}

func accept(ctx context.Context, operator *etcd.Operator, args []string) error {
	survey, err := operator.Survey(ctx)
	if err != nil {
		return err
	}
	for _, r := range admin.DescribeDiscovery(survey) {
		if r.Pool == args[0] && r.Held != "" {
			return operator.Give(ctx, plan.Order{Kind: plan.OrderAccept, Pool: r.Pool, Answer: r.Held})
		}
	}
	return fmt.Errorf("no answer from DNS waits for pool %q; cacheproxy status lists those that do", args[0])
}

func forget(ctx context.Context, operator *etcd.Operator, args []string) error {
	found, err := operator.Forget(ctx, args[0])
	if err == nil && !found {
		return fmt.Errorf("proxy %q has not vanished; cacheproxy status lists those that hold up the fleet", args[0])
	}
	return err
}
