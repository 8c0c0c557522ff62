package cli

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cacheproxy/cacheproxy/internal/cli/overview"
	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/plan"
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
		Long: "Print one line a key: the key, a tab and the name of its owner, after following prefixes.\n" +
			"With --replicas, a key of a replicated pool gets all its servers, with their zones.\n" +
			"With --etcd or --config in place of --routing, use the fleet's document, and mark each primary.\n" +
			"With no keys, read one a line from standard input. No cache server is contacted.",
		Example: "  cacheproxy locate --routing routing.yaml --pool main user:1 user:2\n" +
			"  cacheproxy locate --etcd 127.0.0.1:2379 --pool pages --replicas home\n" +
			"  redis-cli -p 7001 --scan | cacheproxy locate --routing routing.yaml --pool main",
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	flags := addFleetFlags(cmd)
	replicas := cmd.Flags().Bool("replicas", false, "list all of a key's servers")
	cmd.Flags().StringVar(&path, "routing", "", "the routing document's `file`")
	cmd.Flags().StringVar(&poolName, "pool", "", "`name` of the pool that the keys are sent to")
	cmd.MarkFlagsOneRequired("routing", "config", "etcd", "prefix")
	for _, other := range []string{"config", "etcd", "prefix"} {
		cmd.MarkFlagsMutuallyExclusive("routing", other)
	}
	cobra.CheckErr(errors.Join(cmd.MarkFlagFilename("routing", documentExtensions...),
		cmd.RegisterFlagCompletionFunc("pool", func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
			return completePools(path)
		})))
	cmd.RunE = func(cmd *cobra.Command, keys []string) (err error) {
		l := &locator{replicas: *replicas, services: map[*routing.Pool]plan.Service{}}
		if cmd.Flags().Changed("routing") {
			l.table, err = loadRoutingTable(path)
		} else {
			err = flags.withSurvey(cmd.Context(), l.useFleet)
		}
		if err != nil {
			return err
		}
		if poolName == "" {
			return fmt.Errorf("%w: locate needs --pool, one of %s", errUsage, strings.Join(l.table.Names(), ", "))
		}
		pool := l.table.Pool(poolName)
		if pool == nil {
			return fmt.Errorf("--pool must be one of %s, not %.64q", strings.Join(l.table.Names(), ", "), poolName)
		}
		for _, reached := range pool.Reach() {
			if reached.Undiscovered() {
				return fmt.Errorf("pool %q takes its servers from DNS, and this document has none yet; ask a running fleet, with --etcd or --config", reached.Name)
			}
		}
		return l.locateKeys(pool, keys, cmd.InOrStdin(), cmd.OutOrStdout())
	}
	return cmd
}

// A locator says where keys are.
type locator struct {
	table    *routing.Table
	replicas bool
	services map[*routing.Pool]plan.Service // of the replicated pools, if a fleet was asked
}

func (l *locator) useFleet(_ *etcd.Operator, survey fleet.Survey) error {
	if l.table = overview.TableOf(survey); l.table == nil {
		return errors.New("the fleet has no valid routing document")
	}
	for _, pool := range l.table.ReplicatedPools() {
		l.services[pool] = cmp.Or(survey.Plan, &plan.Plan{}).Replication.Service(pool)
	}
	return nil
}

// describe takes the pool that holds the key.
func (l *locator) describe(pool *routing.Pool, key []byte) string {
	switch {
	case pool.IsCluster():
		return fmt.Sprint("slot ", placement.Slot(key)) // only the Cluster knows who has it
	case !l.replicas || pool.Replication == nil:
		return pool.Servers[pool.Place(key)].Name
	}
	var columns []string
	holders := pool.Holders(nil, key)
	for _, i := range holders {
		var facts []string
		if zone := pool.Servers[i].Zone; zone != "" {
			facts = append(facts, "zone "+zone)
		}
		if service, known := l.services[pool]; known {
			if service.Absent(i) {
				facts = append(facts, terminal.Line(string(service.States[i])))
			}
			if service.Primary(holders) == i {
				facts = append(facts, "primary")
			}
		}
		column := pool.Servers[i].Name
		if len(facts) > 0 {
			column += " (" + strings.Join(facts, ", ") + ")"
		}
		columns = append(columns, column)
	}
	return strings.Join(columns, "\t")
}

func (l *locator) locateKeys(pool *routing.Pool, keys []string, in io.Reader, out io.Writer) error {
	buffered, onTerminal := bufio.NewWriter(out), terminal.Is(out)
	locate := func(key []byte) error {
		holder := pool.Route(key)
		server := l.describe(holder, holder.PlacedAs(key))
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
		if table, err := routing.Parse(balanced); err == nil && moved > 0 && table.Pool(*pool).Replication != nil {
			fmt.Fprintln(cmd.ErrOrStderr(), "Slots choose only each key's owner. cacheproxy plan shows what is copied, with the replicas.")
		}
		return nil
	}
	return cmd
}
