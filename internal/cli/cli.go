// Package cli has the commands and their flags, a file for each command or pair.
// What takes more than a few lines is in a subpackage: rollout edits the routing
// document, overview shows the fleet, and terminal prints safely.
package cli

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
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
	root.AddCommand(newServeCommand(), newInvalidatorCommand(), newDemoCommand(), newVersionCommand())
	root.AddCommand(newCheckCommand(), newLocateCommand(), newRebalanceCommand(), newImportCommand(), newSchemaCommand())
	root.AddCommand(newPlanCommand(), newApplyCommand(), newHistoryCommand(), newRollbackCommand())
	root.AddCommand(newStatusCommand(), newHotKeysCommand(), newTopCommand())
	root.AddCommand(newOrderCommands()...)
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

// untilInterrupted ends at SIGINT, SIGTERM or one of others. A second signal has
// its default effect.
func untilInterrupted(ctx context.Context, others ...os.Signal) (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(ctx, append(others, os.Interrupt, syscall.SIGTERM)...)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}

func addJSONFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("json", false, "print JSON, for scripts")
}

// show prints a result for people or for scripts.
func show(cmd *cobra.Command, result fmt.Stringer, asJSON bool) error {
	if asJSON {
		return terminal.JSON(cmd.OutOrStdout(), result, "  ")
	}
	_, err := fmt.Fprint(cmd.OutOrStdout(), result)
	return err
}

// printText prints text that may quote a file or a server.
func printText(cmd *cobra.Command, text string) error {
	_, err := fmt.Fprint(cmd.OutOrStdout(), terminal.Text(text))
	return err
}
