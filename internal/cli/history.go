package cli

import (
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/rollout"
	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
)

func newHistoryCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history [REVISION]",
		Short: "List past routing documents, or print one",
		Long: fmt.Sprintf("List the last %d routing documents that the fleet accepted, however they were written,\n"+
			"or print the one at a revision. The history survives etcd's compaction.", etcd.MaxVersions),
		Example:           "  cacheproxy history --config cacheproxy.yaml\n  cacheproxy history 42 --config cacheproxy.yaml > routing.yaml",
		Args:              optionalRevision,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	flags, asJSON := addFleetFlags(cmd), addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return flags.withSurvey(cmd.Context(), func(operator *etcd.Operator, survey fleet.Survey) error {
			history, err := rollout.ReadHistory(cmd.Context(), operator, survey)
			if err != nil {
				return err
			}
			if len(args) == 0 {
				return show(cmd, history, *asJSON)
			}
			entry, err := history.At(revisionIn(args))
			if err != nil {
				return err
			}
			if !*asJSON && terminal.Is(cmd.OutOrStdout()) {
				entry.Text = terminal.Text(entry.Text)
			}
			return show(cmd, entry, *asJSON)
		})
	}
	return cmd
}

func newRollbackCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rollback [REVISION]",
		Short: "Store an earlier routing document again",
		Long: "Apply a document from the history as a new edit, so keys move back as they moved out.\n" +
			"With no revision, undo the last edit: take the document in force if the stored one was rejected,\n" +
			"and otherwise the newest that differs from it.",
		Example:           "  cacheproxy rollback --config cacheproxy.yaml --wait\n  cacheproxy rollback 42 --etcd 127.0.0.1:2379",
		Args:              optionalRevision,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	flags := addEditFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return flags.withSurvey(cmd.Context(), func(operator *etcd.Operator, survey fleet.Survey) error {
			history, err := rollout.ReadHistory(cmd.Context(), operator, survey)
			if err != nil {
				return err
			}
			entry, err := history.Undo(survey)
			if len(args) > 0 {
				entry, err = history.At(revisionIn(args))
			}
			if err != nil {
				return err
			}
			return flags.store(cmd, operator, survey, entry.Draft())
		})
	}
	return cmd
}

func optionalRevision(cmd *cobra.Command, args []string) error {
	if len(args) == 1 && revisionIn(args) <= 0 {
		return fmt.Errorf("%q is not a revision; history lists them", args[0])
	}
	return cobra.MaximumNArgs(1)(cmd, args)
}

// revisionIn returns 0 if the argument is not a number.
func revisionIn(args []string) int64 {
	revision, _ := strconv.ParseInt(args[0], 10, 64)
	return revision
}
