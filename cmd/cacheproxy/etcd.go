package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
)

// fleetFlags say which fleet a command talks to.
type fleetFlags struct {
	configPath string
	endpoints  []string
	prefix     string
}

func addFleetFlags(cmd *cobra.Command) *fleetFlags {
	f := &fleetFlags{}
	cmd.Flags().StringVarP(&f.configPath, "config", "c", "", "a process `FILE`, for its etcd section")
	cmd.Flags().StringSliceVar(&f.endpoints, "etcd", []string{"127.0.0.1:2379"}, "etcd's `HOST:PORT`, or several with commas")
	cmd.Flags().StringVar(&f.prefix, "prefix", "/cacheproxy", "the fleet's `PREFIX` in etcd")
	cmd.MarkFlagsMutuallyExclusive("config", "etcd")
	cmd.MarkFlagsMutuallyExclusive("config", "prefix")
	return f
}

func (f *fleetFlags) connect(ctx context.Context) (*fleet.Operator, error) {
	if f.configPath == "" {
		return fleet.NewOperator(ctx, config.Etcd{Endpoints: f.endpoints, Prefix: f.prefix})
	}
	cfg, err := config.Load(f.configPath)
	if err != nil {
		return nil, err
	}
	if cfg.Etcd == nil {
		return nil, fmt.Errorf("%s has a routing_file, and this command needs etcd", f.configPath)
	}
	return fleet.NewOperator(ctx, *cfg.Etcd)
}
