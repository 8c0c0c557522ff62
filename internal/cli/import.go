package cli

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/twemproxy"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const importExample = "  cacheproxy import twemproxy /etc/nutcracker/nutcracker.yml --out /etc/cacheproxy"

func newImportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "import",
		Short:   "Convert another proxy's configuration",
		Example: importExample,
	}
	cmd.AddCommand(newImportTwemproxyCommand())
	return cmd
}

func newImportTwemproxyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "twemproxy FILE --out DIR",
		Short: "Convert a nutcracker.yml",
		Long: "Write DIR/cacheproxy.yaml and DIR/routing.yaml, which listen where twemproxy does and find every key\n" +
			"where it put it. Passwords go to files of their own. Each setting with no equivalent gets a line.",
		Example:           importExample,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeDocument,
	}
	dir := cmd.Flags().String("out", "", "the `DIR` to write to")
	admin := cmd.Flags().String("admin", "127.0.0.1:9150", "the `HOST:PORT` for metrics and status")
	force := cmd.Flags().Bool("force", false, "overwrite files that exist")
	cobra.CheckErr(errors.Join(cmd.MarkFlagRequired("out"), cmd.MarkFlagDirname("out")))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if _, _, err := routing.ParseHostPort(*admin); err != nil {
			return fmt.Errorf("%w: --admin: %w", errUsage, err)
		}
		source, err := readDraft(cmd, args[0])
		if err != nil {
			return err
		}
		conversion, err := twemproxy.Convert([]byte(source.Text), *admin)
		if err != nil {
			return fmt.Errorf("%s: %w", source.Name, err)
		}
		paths, err := conversion.Write(*dir, *force)
		if err != nil {
			return err
		}
		report := ""
		for _, note := range conversion.Notes {
			report += note + "\n"
		}
		for _, path := range paths {
			report += "wrote " + path + "\n"
		}
		for _, step := range conversion.Steps {
			report += "ACTION NEEDED: " + step + "\n"
		}
		report += "Stop twemproxy, then run: cacheproxy serve --config " + filepath.Join(*dir, twemproxy.ProcessFile) + "\n"
		return printText(cmd, report)
	}
	return cmd
}
