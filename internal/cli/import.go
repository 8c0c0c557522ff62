package cli

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/importer"
	"github.com/cacheproxy/cacheproxy/internal/cli/mcrouter"
	"github.com/cacheproxy/cacheproxy/internal/cli/twemproxy"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	importTwemproxyExample = "  cacheproxy import twemproxy /etc/nutcracker/nutcracker.yml --out /etc/cacheproxy"
	importMcrouterExample  = "  cacheproxy import mcrouter /etc/mcrouter/config.json --listen 127.0.0.1:5000 --out /etc/cacheproxy"
)

func newImportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "import",
		Short:   "Convert another proxy's configuration",
		Example: importTwemproxyExample + "\n" + importMcrouterExample,
	}
	cmd.AddCommand(newImportTwemproxyCommand(), newImportMcrouterCommand())
	return cmd
}

func newImportTwemproxyCommand() *cobra.Command {
	return asImporter(twemproxy.Convert, &cobra.Command{
		Use:   "twemproxy FILE --out DIR",
		Short: "Convert a nutcracker.yml",
		Long: "Write DIR/cacheproxy.yaml and DIR/routing.yaml, which listen where twemproxy does and find every key\n" +
			"where it put it. Passwords go to files of their own. Each setting with no equivalent gets a line.",
		Example: importTwemproxyExample,
	})
}

func newImportMcrouterCommand() *cobra.Command {
	var options mcrouter.Options
	cmd := asImporter(func(source []byte, admin string) (*importer.Conversion, error) {
		options.Admin = admin
		return mcrouter.Convert(source, options)
	}, &cobra.Command{
		Use:   "mcrouter FILE --out DIR",
		Short: "Convert an mcrouter configuration",
		Long: "Write DIR/cacheproxy.yaml and DIR/routing.yaml, which find every key where mcrouter put it. Each way in\n" +
			"which they behave differently gets a line. A route that cannot be expressed is refused, with its place.\n" +
			"No server is contacted, and no name is looked up.",
		Example: importMcrouterExample,
		PreRunE: func(*cobra.Command, []string) error {
			if err := options.Check(); err != nil {
				return fmt.Errorf("%w: %w", errUsage, err)
			}
			return nil
		},
	})
	cmd.Flags().StringVar(&options.Listen, "listen", "127.0.0.1:5000", "the `HOST:PORT` or unix:PATH at which clients reach mcrouter")
	cmd.Flags().StringVar(&options.RoutePrefix, "route-prefix", "", "mcrouter's -R: the `/REGION/CLUSTER/` whose route to convert")
	return cmd
}

// asImporter completes a command that converts one file.
func asImporter(convert func(source []byte, admin string) (*importer.Conversion, error), cmd *cobra.Command) *cobra.Command {
	cmd.Args, cmd.ValidArgsFunction = cobra.ExactArgs(1), completeDocument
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
		conversion, err := convert([]byte(source.Text), *admin)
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
		report += "Stop " + cmd.Name() + ", then run: cacheproxy serve --config " + filepath.Join(*dir, importer.ProcessFile) + "\n"
		return printText(cmd, report)
	}
	return cmd
}
