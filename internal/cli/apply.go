package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/rollout"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

func newApplyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "apply ROUTING",
		Short: "Store a routing document in etcd",
		Long: "Validate a routing document, store it with compare-and-swap, and show what it changes.\n" +
			"With --if-revision, it is stored only if nobody has edited since plan showed that revision.\n" +
			"ROUTING may be - for standard input.",
		Example: "  cacheproxy apply routing.yaml --config cacheproxy.yaml --wait\n" +
			"  cacheproxy apply routing.yaml --etcd 127.0.0.1:2379 --if-revision 42 --wait --timeout 10m",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeDocument,
	}
	flags := addEditFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		draft, _, err := readValidDraft(cmd, args[0])
		if err != nil {
			return err
		}
		return flags.withSurvey(cmd.Context(), func(operator *etcd.Operator, survey fleet.Survey) error {
			return flags.store(cmd, operator, survey, draft)
		})
	}
	return cmd
}

// editFlags belong to the commands that write the routing document.
type editFlags struct {
	*fleetFlags
	asJSON   *bool
	revision int64
	wait     bool
	timeout  time.Duration
}

func addEditFlags(cmd *cobra.Command) *editFlags {
	f := &editFlags{fleetFlags: addFleetFlags(cmd), asJSON: addJSONFlag(cmd)}
	cmd.Flags().Int64Var(&f.revision, "if-revision", 0, "write only if the stored document is at this `REVISION`; 0 means that there is none")
	cmd.Flags().BoolVar(&f.wait, "wait", false, "show progress until the fleet has settled")
	cmd.Flags().DurationVar(&f.timeout, "timeout", 0, "stop waiting after this `DURATION`; the edit goes on")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if f.timeout < 0 || f.timeout > 0 && !f.wait {
			return errors.New("--timeout needs --wait and a duration above 0")
		}
		return nil
	}
	return f
}

func (f *editFlags) store(cmd *cobra.Command, operator *etcd.Operator, survey fleet.Survey, draft rollout.Draft) error {
	if cmd.Flags().Changed("if-revision") {
		if err := rollout.Pin(survey, f.revision); err != nil {
			return err
		}
	}
	outcome, err := rollout.Apply(cmd.Context(), operator, survey, draft)
	if err != nil {
		return err
	}
	if !*f.asJSON {
		fmt.Fprint(cmd.OutOrStdout(), outcome)
	}
	if f.wait {
		err = f.await(cmd, operator, outcome.Document(draft))
		outcome.Settled = err == nil
	}
	if *f.asJSON {
		return errors.Join(err, show(cmd, outcome, true))
	}
	return err
}

func (f *editFlags) await(cmd *cobra.Command, operator *etcd.Operator, stored plan.Document) error {
	ctx, stop := untilInterrupted(cmd.Context())
	defer stop()
	if f.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, f.timeout)
		defer cancel()
	}
	return rollout.Wait(ctx, operator, stored, cmd.ErrOrStderr())
}
