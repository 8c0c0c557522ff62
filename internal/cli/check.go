package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/rollout"
	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/invalidator"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func newCheckCommand() *cobra.Command {
	var configPath string
	cmd := &cobra.Command{
		Use:   "check [ROUTING] [--config FILE]",
		Short: "Validate a routing document or a process file",
		Long: "Validate a routing document, a process file, or that the two fit, without contacting any server.\n" +
			"A process file's routing_file is checked with it. A fault exits 1 with its line and cause.",
		Example:           "  cacheproxy check routing.yaml\n  cacheproxy check --config cacheproxy.yaml",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeDocument,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 && configPath == "" {
				return fmt.Errorf("%w: name a routing document, or pass --config", errUsage)
			}
			report, err := check(cmd, configPath, strings.Join(args, ""))
			if err != nil {
				return err
			}
			return printText(cmd, report)
		},
	}
	cmd.Flags().StringVarP(&configPath, "config", "c", "", "a process `FILE`")
	return cmd
}

func check(cmd *cobra.Command, configPath, routingPath string) (report string, err error) {
	var cfg *config.Config
	if configPath != "" {
		if cfg, err = config.Load(configPath); err != nil {
			return "", err
		}
		report = configPath + ": ok\n"
		for _, l := range cfg.Listeners {
			report += fmt.Sprintf("  %s: protocol %s, pool %q\n", l.Address, l.Protocol, l.Pool)
		}
		if routingPath = cmp.Or(routingPath, cfg.RoutingFile); routingPath == "" {
			return report, nil
		}
	}
	draft, table, err := readValidDraft(cmd, routingPath)
	if err != nil {
		return "", err
	}
	if cfg != nil {
		if err := cfg.CheckPools(table); err != nil {
			return "", fmt.Errorf("%s: %w", configPath, err)
		}
		if err := table.CheckWithoutEtcd(); err != nil && cfg.Etcd == nil {
			return "", fmt.Errorf("%s: %w", draft.Name, err)
		}
		if allowlist := cfg.Allowlist(); allowlist != nil {
			if err := table.CheckSecrets(allowlist.Vet); err != nil {
				return "", fmt.Errorf("%s: %w", draft.Name, err)
			}
		}
	}
	report += draft.Name + ": ok\n"
	for _, pool := range table.DeclaredPools() {
		report += fmt.Sprintf("  %s: protocol %s, placement %s, timeout %s, %s\n",
			pool.Name, pool.Protocol, pool.Algorithm, pool.Timeout, countServers(pool))
	}
	return report + zoneNotes(cfg, table) + tagNotes(cfg, table), nil
}

// zoneNotes tells of what is valid, but may not be meant. cfg may be nil.
func zoneNotes(cfg *config.Config, table *routing.Table) (notes string) {
	for _, pool := range table.ReplicatedPools() {
		if note := rollout.ZoneNote(pool); note != "" {
			notes += "Note: " + note + "\n"
		}
		leadsThere := func(l config.Listener) bool { return slices.Contains(table.Pool(l.Pool).Reach(), pool) }
		if zones := rollout.Zones(pool); cfg != nil && len(zones) > 0 && !slices.Contains(zones, cfg.Zone) && slices.ContainsFunc(cfg.Listeners, leadsThere) {
			notes += fmt.Sprintf("Note: the process file's zone is not one of pool %q's (%s), so this proxy reads from every zone\n", pool.Name, strings.Join(zones, ", "))
		}
	}
	return notes
}

// tagNotes tells of the pools in which Cluster clients' tags do not keep keys together.
func tagNotes(cfg *config.Config, table *routing.Table) (notes string) {
	for _, pool := range table.DeclaredPools() {
		leadsThere := func(l config.Listener) bool {
			return l.ClusterMode && slices.Contains(table.Pool(l.Pool).Reach(), pool)
		}
		if cfg != nil && pool.Tag != "{}" && len(pool.Servers) > 1 && slices.ContainsFunc(cfg.Listeners, leadsThere) {
			notes += fmt.Sprintf("Note: pool %q lacks hash_tag: \"{}\", so Cluster clients can get CROSSSLOT for keys that share a tag\n", pool.Name)
		}
	}
	return notes
}

func countServers(pool *routing.Pool) string {
	if pool.Undiscovered() {
		return "servers from DNS at " + cmp.Or(pool.Discovery.SRV, pool.Discovery.Name)
	}
	if pool.IsCluster() {
		return fmt.Sprint("cluster seeds ", len(pool.Cluster))
	}
	if r := pool.Replication; r != nil {
		return fmt.Sprintf("servers %d, factor %d, zones %d", len(pool.Servers), r.Factor, len(rollout.Zones(pool)))
	}
	if pool.Databases > 1 {
		return fmt.Sprintf("servers %d, databases %d", len(pool.Servers), pool.Databases)
	}
	return fmt.Sprint("servers ", len(pool.Servers))
}

func newSchemaCommand() *cobra.Command {
	return &cobra.Command{
		Use:       "schema process|routing|invalidator",
		Short:     "Print the JSON Schema of the process file, the routing document or the invalidator's file",
		Example:   "  cacheproxy schema routing > routing.schema.json",
		ValidArgs: []string{"process", "routing", "invalidator"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE: func(cmd *cobra.Command, args []string) error {
			schemas := map[string]func() *yamlfile.Schema{"process": config.Schema, "routing": routing.Schema, "invalidator": invalidator.Schema}
			return terminal.JSON(cmd.OutOrStdout(), schemas[args[0]](), "  ")
		},
	}
}
