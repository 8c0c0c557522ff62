// Package cli has the commands and their flags.
package cli

import (
	"fmt"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// Run runs the command that the process's arguments name, and returns its exit
// code. An empty version stands for the one that Go recorded.
func Run(version string) int {
	root := &cobra.Command{
		Use:           "cacheproxy",
		Short:         "A routing proxy for Redis and memcached",
		Long:          "A routing proxy for Redis and memcached.\n\n" + exitCodesHelp,
		Version:       buildVersion(version),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(newServeCommand(), newDemoCommand(), newCheckCommand(), newLocateCommand(), newVersionCommand())
	root.AddCommand(append(newOrderCommands(), newForgetCommand())...)
	root.AddCommand(newPlanCommand(), newApplyCommand(), newHistoryCommand(), newRollbackCommand(), newRebalanceCommand())
	root.AddCommand(newStatusCommand(), newHotKeysCommand(), newImportCommand(), newSchemaCommand())
	return execute(root)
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

func buildVersion(version string) string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return info.Main.Version
	}
	return version
}
