// Command fleetbench measures the control plane of a large fleet. Each simulated
// member is the real member, leader, hot-key agent and reshard agent, with its own
// connection to a real etcd. Only the data path is missing: requests are made up,
// and a plan drains at once. The servers are real, and so is one proxy.
//
// The leader has a process of its own, so that its CPU can be told apart, as have the
// proxy and each member that is to be killed.
// The rest share this one, so its CPU is part of every
// barrier. A real fleet does that work in parallel, and pays for a network instead.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime/debug"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

const (
	prefix, poolName = "/cacheproxy", "main"
	// patience bounds each wait for the fleet.
	patience = 90 * time.Second
)

var (
	sizes    = flag.String("members", "200,2000", "the sizes of the fleets, which run one after another")
	only     = flag.String("phases", "edits,churn,hold,viral", "the phases that follow the start and the idle one")
	leaseTTL = flag.Duration("lease-ttl", 5*time.Second, "etcd.lease_ttl")
	profile  = flag.String("cpuprofile", "", "a file for this process's CPU profile, from the last fleet's idle phase on")
)

func main() {
	flag.Parse()
	run := compare
	if *guestOf != "" {
		run = beGuest
	}
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "fleetbench:", err)
		os.Exit(1)
	}
}

// compare prints a column of figures for each fleet, even if one has failed.
func compare() error {
	if *leaseTTL < 2*time.Second {
		return errors.New("-lease-ttl must be at least 2s")
	}
	// One collection of all the members' heaps would stall them all, as no real one does.
	debug.SetGCPercent(-1)
	debug.SetMemoryLimit(4 << 30)
	var results table
	defer results.print()
	fleets := strings.Split(*sizes, ",")
	for i, text := range fleets {
		size, err := strconv.Atoi(text)
		if err != nil || size < 4 {
			return fmt.Errorf("-members: %q is not a number of 4 or more", text)
		}
		results.columns = append(results.columns, map[string]string{})
		results.add("members", "%d", size)
		if err := measure(size, &results, *profile != "" && i == len(fleets)-1); err != nil {
			return fmt.Errorf("%d members: %w", size, err)
		}
	}
	return nil
}

func measure(size int, results *table, profiled bool) error {
	b := &bench{table: results, size: size, rate: usualRate}
	defer b.stop()
	if err := b.start(); err != nil {
		return err
	}
	if profiled {
		file, err := os.Create(*profile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	phases := map[string]func() error{"idle": b.idle, "edits": b.edits, "churn": b.reshardInChurn, "hold": b.deathInHold, "viral": b.viralKey}
	for name := range strings.SplitSeq(strings.TrimSuffix("idle,"+*only, ","), ",") {
		if phases[name] == nil {
			return fmt.Errorf("-phases: there is no phase %q", name)
		}
		fmt.Fprintf(os.Stderr, "%d members: %s\n", size, name)
		if err := phases[name](); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	b.add("warnings, such as of a lost lease", "%d", b.warnings.Load())
	return nil
}

// A table has a row for each figure and a column for each fleet.
type table struct {
	rows    []string
	columns []map[string]string
}

func (t *table) add(row, format string, values ...any) {
	if !slices.Contains(t.rows, row) {
		t.rows = append(t.rows, row)
	}
	t.columns[len(t.columns)-1][row] = fmt.Sprintf(format, values...)
}

func (t *table) print() {
	out := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	defer out.Flush()
	for _, row := range t.rows {
		fmt.Fprint(out, row)
		for _, column := range t.columns {
			fmt.Fprint(out, "\t", column[row])
		}
		fmt.Fprintln(out)
	}
}
