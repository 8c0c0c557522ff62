package cli

import (
	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/rollout"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

var documentExtensions = []string{"yaml", "yml", "json"}

// readDraft takes "-" for standard input.
func readDraft(cmd *cobra.Command, path string) (rollout.Draft, error) {
	if path == "-" {
		text, err := yamlfile.Read(cmd.InOrStdin())
		return rollout.Draft{Name: "standard input", Text: string(text)}, err
	}
	text, err := yamlfile.ReadFile(path)
	return rollout.Draft{Name: path, Text: string(text)}, err
}

// readValidDraft finds a fault before any time is spent on etcd.
func readValidDraft(cmd *cobra.Command, path string) (rollout.Draft, *routing.Table, error) {
	draft, err := readDraft(cmd, path)
	if err != nil {
		return draft, nil, err
	}
	table, err := draft.Table()
	return draft, table, err
}

// loadRoutingTable leaves standard input alone.
func loadRoutingTable(path string) (*routing.Table, error) {
	text, err := yamlfile.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return rollout.Draft{Name: path, Text: string(text)}.Table()
}

func completeDocument(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return documentExtensions, cobra.ShellCompDirectiveFilterFileExt
}

func completePools(path string) ([]string, cobra.ShellCompDirective) {
	if table, err := loadRoutingTable(path); err == nil {
		return table.Names(), cobra.ShellCompDirectiveNoFileComp
	}
	return nil, cobra.ShellCompDirectiveNoFileComp
}
