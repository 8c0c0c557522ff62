package cli

import (
	"fmt"

	"github.com/spf13/cobra"
)

func newForgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "forget PROXY",
		Short: "Stop waiting for a proxy that vanished",
		Long: "Let the fleet move on without a proxy that lost its lease, when too few servers are left to take the\n" +
			"stamp that would stop it. Be sure that it is not running: if it is, it may serve stale values.",
		Example: "  cacheproxy forget web-3-k2j4n5m6p7 --etcd 127.0.0.1:2379",
		Args:    cobra.ExactArgs(1),
	}
	flags := addFleetFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		operator, err := flags.connect(cmd.Context())
		if err != nil {
			return err
		}
		defer operator.Close()
		if found, err := operator.Forget(cmd.Context(), args[0]); err != nil {
			return err
		} else if !found {
			return fmt.Errorf("proxy %q has not vanished; cacheproxy status lists those that hold up the fleet", args[0])
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), "the fleet no longer waits for the proxy")
		return err
	}
	return cmd
}
