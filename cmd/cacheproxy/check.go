package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/yamlfile"
)

func newCheckCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "check ROUTING",
		Short: "Validate a routing document",
		Long:  "Validate a routing document without contacting any server. A fault exits 1 with its line and cause.",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			table, err := loadRoutingTable(args[0])
			if err != nil {
				return err
			}
			report := args[0] + ": ok\n"
			for _, pool := range table.Pools {
				report += fmt.Sprintf("  %s: protocol %s, placement %s, timeout %s, servers %d\n",
					pool.Name, pool.Protocol, pool.Placement, pool.Timeout, len(pool.Servers))
			}
			_, err = fmt.Fprint(cmd.OutOrStdout(), report)
			return err
		},
	}
}

func loadRoutingTable(path string) (*routing.Table, error) {
	document, err := yamlfile.ReadFile(path)
	if err != nil {
		return nil, err
	}
	table, err := routing.Parse(document)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return table, nil
}
