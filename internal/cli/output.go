package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
)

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
