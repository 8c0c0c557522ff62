package cli

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/rollout"
	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
)

const (
	exitFailed = iota + 1
	exitUsage
	exitEtcd
	exitConflict
	exitUnsettled
	exitCheck
)

const exitCodesHelp = `Exit codes:
  0  done
  1  failed: an invalid file, a rejected edit, or any cause not below
  2  wrong command, flag or argument
  3  etcd did not answer, or refused
  4  somebody else changed the routing document
  5  the edit is stored, but --wait ended before the fleet had settled
  6  --check found changes or problems`

var (
	errUsage = errors.New("wrong usage")
	errCheck = errors.New("check failed")
)

// execute runs the command line and returns the exit code.
func execute(root *cobra.Command) int {
	root.InitDefaultCompletionCmd()
	started := false
	noteStart(root, &started)
	cmd, err := root.ExecuteC()
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "cacheproxy:", terminal.Text(err.Error()))
	switch {
	case !started, errors.Is(err, errUsage):
		fmt.Fprintf(os.Stderr, "Run '%s --help' for usage.\n", cmd.CommandPath())
		return exitUsage
	case errors.Is(err, etcd.ErrUnavailable):
		return exitEtcd
	case errors.Is(err, etcd.ErrConflict):
		return exitConflict
	case errors.Is(err, rollout.ErrUnsettled):
		return exitUnsettled
	case errors.Is(err, errCheck):
		return exitCheck
	}
	return exitFailed
}

// noteStart tells cobra's own errors, which have no type, from a command's.
func noteStart(cmd *cobra.Command, started *bool) {
	if cmd.HasParent() && !cmd.Runnable() { // cobra would print help and succeed, whatever follows
		cmd.Args, cmd.RunE = cobra.NoArgs, needSubcommand
	}
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*started = true
			return run(cmd, args)
		}
	}
	for _, child := range cmd.Commands() {
		noteStart(child, started)
	}
}

func needSubcommand(cmd *cobra.Command, _ []string) error {
	var names []string
	for _, child := range cmd.Commands() {
		names = append(names, child.Name())
	}
	return fmt.Errorf("%w: %s takes one of: %s", errUsage, cmd.Name(), strings.Join(names, ", "))
}
