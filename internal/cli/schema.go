package cli

import (
	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func newSchemaCommand() *cobra.Command {
	return &cobra.Command{
		Use:       "schema process|routing",
		Short:     "Print the JSON Schema of the process file or the routing document",
		Example:   "  cacheproxy schema routing > routing.schema.json",
		ValidArgs: []string{"process", "routing"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE: func(cmd *cobra.Command, args []string) error {
			schema := routing.Schema()
			if args[0] == "process" {
				schema = config.Schema()
			}
			return terminal.JSON(cmd.OutOrStdout(), schema, "  ")
		},
	}
}
