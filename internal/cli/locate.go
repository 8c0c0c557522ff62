package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// maxLocateLine bounds one key on standard input.
const maxLocateLine = 64 << 20

func newLocateCommand() *cobra.Command {
	var path, poolName string
	cmd := &cobra.Command{
		Use:   "locate --routing ROUTING --pool NAME [KEY...]",
		Short: "Print the server that holds each key",
		Long: "Print one line a key: the key, a tab and the name of its server, after following prefixes.\n" +
			"With no keys, read one a line from standard input. No server is contacted.",
		Example: "  cacheproxy locate --routing routing.yaml --pool main user:1 user:2\n" +
			"  redis-cli -p 7001 --scan | cacheproxy locate --routing routing.yaml --pool main",
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, keys []string) error {
			table, err := loadRoutingTable(path)
			if err != nil {
				return err
			}
			if poolName == "" {
				return fmt.Errorf("%w: locate needs --pool, one of %s", errUsage, strings.Join(table.Names(), ", "))
			}
			pool := table.Pool(poolName)
			if pool == nil {
				return fmt.Errorf("--pool must be one of %s, not %.64q", strings.Join(table.Names(), ", "), poolName)
			}
			return locateKeys(pool, keys, cmd.InOrStdin(), cmd.OutOrStdout())
		},
	}
	cmd.Flags().StringVar(&path, "routing", "", "the routing document's `file`")
	cmd.Flags().StringVar(&poolName, "pool", "", "`name` of the pool that the keys are sent to")
	cobra.CheckErr(errors.Join(cmd.MarkFlagRequired("routing"), cmd.MarkFlagFilename("routing", documentExtensions...),
		cmd.RegisterFlagCompletionFunc("pool", func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
			return completePools(path)
		})))
	return cmd
}

func locateKeys(pool *routing.Pool, keys []string, in io.Reader, out io.Writer) error {
	buffered, onTerminal := bufio.NewWriter(out), terminal.Is(out)
	locate := func(key []byte) error {
		holder := pool.Route(key)
		server := holder.Servers[holder.Place(key)].Name
		if holder.IsCluster() {
			server = fmt.Sprint("slot ", placement.Slot(key)) // only the Cluster knows who has it
		}
		if onTerminal {
			key = []byte(terminal.Key(key))
		}
		_, err := fmt.Fprintf(buffered, "%s\t%s\n", key, server)
		return err
	}
	for _, key := range keys {
		if err := locate([]byte(key)); err != nil {
			return err
		}
	}
	if len(keys) > 0 {
		return buffered.Flush()
	}
	lines := bufio.NewScanner(flushingReader{in, buffered})
	lines.Buffer(nil, maxLocateLine)
	for lines.Scan() {
		if err := locate(lines.Bytes()); err != nil {
			return err
		}
	}
	return errors.Join(lines.Err(), buffered.Flush())
}

// flushingReader shows the answers so far before it waits for more keys, so
// that typing them works as well as piping them.
type flushingReader struct {
	in  io.Reader
	out *bufio.Writer
}

func (r flushingReader) Read(p []byte) (int, error) {
	if err := r.out.Flush(); err != nil {
		return 0, err
	}
	return r.in.Read(p)
}

func newRebalanceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rebalance ROUTING --pool NAME",
		Short: "Even out a pool's slots by the fewest moves",
		Long: "Print the routing document with one pool's slots shared out by weight, moving the fewest.\n" +
			"A server that you have added needs no slots yet, and a removed one's are shared among the rest.",
		Example: "  cacheproxy rebalance routing.yaml --pool sessions > balanced.yaml\n" +
			"  cacheproxy rebalance routing.yaml --pool sessions | cacheproxy plan - --config cacheproxy.yaml",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeDocument,
	}
	pool := cmd.Flags().String("pool", "", "the `NAME` of a pool with placement: slots")
	cobra.CheckErr(errors.Join(cmd.MarkFlagRequired("pool"),
		cmd.RegisterFlagCompletionFunc("pool", func(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			return completePools(append(args, "")[0])
		})))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		draft, err := readDraft(cmd, args[0])
		if err != nil {
			return err
		}
		balanced, moved, err := routing.Rebalance([]byte(draft.Text), *pool)
		if err != nil {
			return fmt.Errorf("%s: %w", draft.Name, err)
		}
		if _, err := cmd.OutOrStdout().Write(balanced); err != nil {
			return err
		}
		fmt.Fprintf(cmd.ErrOrStderr(), "%d of %d slots move (%s).\n", moved, placement.SlotCount, terminal.Percent(float64(moved)/placement.SlotCount))
		return nil
	}
	return cmd
}
