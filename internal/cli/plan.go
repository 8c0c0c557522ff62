package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/rollout"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
)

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
	offline := cmd.Flags().Bool("offline", false, "do not ask the cache servers about their memory")
	for _, other := range []string{"config", "etcd", "prefix"} {
		cmd.MarkFlagsMutuallyExclusive("from", other)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		preview, err := previewEdit(cmd, flags, *from, args[0])
		if err != nil {
			return err
		}
		if !*offline {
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
