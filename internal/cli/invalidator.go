package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/invalidator"
)

func newInvalidatorCommand() *cobra.Command {
	var path string
	type action func(*cobra.Command, *invalidator.Config) error
	withConfig := func(act action) func(*cobra.Command, []string) error {
		return func(cmd *cobra.Command, _ []string) error {
			if path == "" {
				return fmt.Errorf("%w: invalidator needs --config FILE", errUsage)
			}
			cfg, err := invalidator.Load(path)
			if err != nil {
				return err
			}
			return act(cmd, cfg)
		}
	}
	cmd := &cobra.Command{
		Use:   "invalidator --config FILE",
		Short: "Follow a database's log, and delete the keys of the rows that change",
		Long: "Follow the log of Postgres, MySQL or MariaDB, and delete the keys of the rows that change\n" +
			"through a proxy. A second instance stands by. SIGTERM or SIGINT stops it.",
		Example: "  cacheproxy invalidator --config /etc/cacheproxy/invalidator.yaml",
		Args:    cobra.NoArgs,
		RunE:    withConfig(runInvalidator),
	}
	cmd.PersistentFlags().StringVarP(&path, "config", "c", "", "the invalidator's `FILE`")
	cmd.AddCommand(&cobra.Command{
		Use:   "check --config FILE",
		Short: "Say what to change in the database's settings and tables, and change nothing",
		Args:  cobra.NoArgs,
		RunE:  withConfig(checkInvalidator),
	}, &cobra.Command{
		Use:   "acknowledge --config FILE",
		Short: "Forget the recorded gaps, once their keys are cleared or have expired",
		Args:  cobra.NoArgs,
		RunE:  withConfig(acknowledgeGaps),
	})
	return cmd
}

func runInvalidator(cmd *cobra.Command, cfg *invalidator.Config) error {
	log, err := newServeLogger(cfg.LogLevel)
	if err != nil {
		return err
	}
	ctx, stop := untilInterrupted(cmd.Context())
	defer stop()
	return invalidator.New(cfg).Run(ctx, log)
}

func checkInvalidator(cmd *cobra.Command, cfg *invalidator.Config) error {
	advice, err := invalidator.New(cfg).Check(cmd.Context())
	var report string
	for _, line := range advice {
		report += "Note: " + line + "\n"
	}
	if err == nil {
		return printText(cmd, report+"ok\n")
	}
	_ = printText(cmd, report) // the error matters more
	return err
}

func acknowledgeGaps(cmd *cobra.Command, cfg *invalidator.Config) error {
	gaps, err := invalidator.New(cfg).Acknowledge(cmd.Context())
	switch {
	case err != nil:
		return err
	case len(gaps) == 0:
		return printText(cmd, "There are no gaps.\n")
	}
	return printText(cmd, "Acknowledged:\n  "+strings.Join(gaps, "\n  ")+"\n")
}
