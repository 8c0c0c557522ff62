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
