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

func newPlanCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "plan ROUTING",
		Short: "Show what a routing document would change",
		Long: "Show how a routing document differs from the one in force, the share of keys that would move,\n" +
			"and each server's share before and after. It asks the servers whether they have room for those keys.\n" +
			"Nothing is written. ROUTING may be - for standard input.",
		Example: "  cacheproxy plan routing.yaml --config cacheproxy.yaml\n" +
			"  cacheproxy plan new.yaml --from routing.yaml    # no etcd",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeDocument,
	}
	flags, asJSON := addFleetFlags(cmd), addJSONFlag(cmd)
	from := cmd.Flags().String("from", "", "compare with this `FILE`, not with etcd")
	strict := cmd.Flags().Bool("check", false, "exit 6 if there is anything to apply")
	offline := cmd.Flags().Bool("offline", false, "do not ask the cache servers about their memory and databases")
	for _, other := range []string{"config", "etcd", "prefix"} {
		cmd.MarkFlagsMutuallyExclusive("from", other)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		preview, err := previewEdit(cmd, flags, *from, args[0])
		if err != nil {
			return err
		}
		if !*offline {
			if err := preview.CheckDatabases(cmd.Context()); err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			preview.CheckRoom(cmd.Context())
		}
		if err := show(cmd, preview, *asJSON); err != nil || !preview.Changed {
			return err
		}
		if *from == "" && !*asJSON {
			fmt.Fprintf(cmd.OutOrStdout(), "To apply this only if nobody else edits first, pass apply --if-revision %d.\n", preview.Revision)
		}
		if *strict {
			return fmt.Errorf("%w: there are changes to apply", errCheck)
		}
		return nil
	}
	return cmd
}

// previewEdit compares a document with the file from, or else with the fleet's.
func previewEdit(cmd *cobra.Command, flags *fleetFlags, from, path string) (preview rollout.Preview, err error) {
	draft, _, err := readValidDraft(cmd, path)
	if err != nil {
		return preview, err
	}
	if from != "" {
		old, _, err := readValidDraft(cmd, from)
		if err != nil {
			return preview, err
		}
		return rollout.CompareFiles(old, draft)
	}
	err = flags.withSurvey(cmd.Context(), func(_ *etcd.Operator, survey fleet.Survey) error {
		preview, err = rollout.Compare(survey, draft)
		return err
	})
	return preview, err
}
