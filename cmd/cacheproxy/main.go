// Command cacheproxy is a routing proxy for Redis and memcached.
package main

import (
	"fmt"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// version is set by the linker for a release.
var version string

func main() {
	root := &cobra.Command{
		Use:           "cacheproxy",
		Short:         "A routing proxy for Redis and memcached",
		Long:          "A routing proxy for Redis and memcached.\n\n" + exitCodesHelp,
		Version:       buildVersion(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(newServeCommand(), newDemoCommand(), newCheckCommand(), newLocateCommand(), newVersionCommand())
	root.AddCommand(append(newOrderCommands(), newForgetCommand())...)
	root.AddCommand(newPlanCommand(), newApplyCommand(), newHistoryCommand(), newRollbackCommand(), newRebalanceCommand())
	root.AddCommand(newStatusCommand(), newHotKeysCommand(), newImportCommand(), newSchemaCommand())
	os.Exit(execute(root))
}

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			fmt.Fprintln(cmd.OutOrStdout(), "cacheproxy version", cmd.Root().Version)
		},
	}
}

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return info.Main.Version
	}
	return version
}
