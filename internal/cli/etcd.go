package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
)

// fleetFlags say which fleet a command talks to.
type fleetFlags struct {
	cmd        *cobra.Command
	configPath string
	endpoints  []string
	prefix     string
}

func addFleetFlags(cmd *cobra.Command) *fleetFlags {
	f := &fleetFlags{cmd: cmd}
	cmd.Flags().StringVarP(&f.configPath, "config", "c", "", "a process `FILE`, for its etcd section")
	cmd.Flags().StringSliceVar(&f.endpoints, "etcd", []string{"127.0.0.1:2379"}, "etcd's `HOST:PORT`, or several with commas")
	cmd.Flags().StringVar(&f.prefix, "prefix", "/cacheproxy", "the fleet's `PREFIX` in etcd")
	cmd.MarkFlagsMutuallyExclusive("config", "etcd")
	cmd.MarkFlagsMutuallyExclusive("config", "prefix")
	cobra.CheckErr(errors.Join(cmd.MarkFlagFilename("config", documentExtensions...),
		cmd.RegisterFlagCompletionFunc("etcd", cobra.NoFileCompletions), cmd.RegisterFlagCompletionFunc("prefix", cobra.NoFileCompletions)))
	return f
}

func (f *fleetFlags) connect(ctx context.Context) (*etcd.Operator, error) {
	if f.configPath == "" {
		if err := f.check(); err != nil {
			return nil, fmt.Errorf("%w: %w", errUsage, err)
		}
		return etcd.NewOperator(ctx, config.Etcd{Endpoints: f.endpoints, Prefix: f.prefix})
	}
	cfg, err := config.Load(f.configPath)
	if err != nil {
		return nil, err
	}
	if cfg.Etcd == nil {
		return nil, fmt.Errorf("%s has a routing_file, and this command needs etcd", f.configPath)
	}
	// Only a process file lets the command log in to the servers.
	f.cmd.SetContext(credentials.NewContext(f.cmd.Context(), cfg.NewKeyring()))
	return etcd.NewOperator(ctx, *cfg.Etcd)
}

func (f *fleetFlags) check() error {
	if len(f.endpoints) == 0 || strings.TrimRight(f.prefix, "/") == "" {
		return errors.New("--etcd and --prefix must not be empty")
	}
	for i := range f.endpoints {
		f.endpoints[i] = strings.TrimSpace(f.endpoints[i])
		if err := config.CheckEndpoint(f.endpoints[i]); err != nil {
			return fmt.Errorf("--etcd: %w", err)
		}
	}
	return nil
}

// withOperator connects for the length of use.
func (f *fleetFlags) withOperator(ctx context.Context, use func(*etcd.Operator) error) error {
	operator, err := f.connect(ctx)
	if err != nil {
		return err
	}
	defer operator.Close()
	return use(operator)
}

// withSurvey also reads the fleet.
func (f *fleetFlags) withSurvey(ctx context.Context, use func(*etcd.Operator, fleet.Survey) error) error {
	return f.withOperator(ctx, func(operator *etcd.Operator) error {
		survey, err := operator.Survey(ctx)
		if err != nil {
			return err
		}
		return use(operator, survey)
	})
}
