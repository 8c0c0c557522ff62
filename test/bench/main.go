//go:build linux

// Command bench compares cacheproxy with other proxies over the same backends.
//
// Each proxy is pinned to one core, and the backends and the load generator to
// the others. The proxies take turns in every round, so that a change in the
// machine's mood touches all alike. With few cores the load side caps
// throughput; CPU per request is the figure to compare.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

type options struct {
	protocols   []dialect
	workloads   []workload
	rounds      int
	duration    time.Duration
	connections int
	keys        int
	minRate     int
	binary      string
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	opts, err := parseFlags()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "cacheproxy-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	if opts.binary == "" {
		opts.binary = filepath.Join(dir, "cacheproxy")
		build := exec.Command("go", "build", "-o", opts.binary, "github.com/cacheproxy/cacheproxy/cmd/cacheproxy")
		if out, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("building cacheproxy: %w\n%s", err, out)
		}
	}
	proxyCPU, err := vacateCPU()
	if err != nil {
		return err
	}
	inLabs := func(name string, compare func(*lab) error) error {
		for _, protocol := range opts.protocols {
			lab := &lab{options: opts, dir: dir, proxyCPU: proxyCPU, protocol: protocol}
			err := compare(lab)
			lab.closeFrom(0)
			if err != nil {
				return fmt.Errorf("%s, %s: %w", protocol.name, name, err)
			}
		}
		return nil
	}
	timed := slices.DeleteFunc(slices.Clone(opts.workloads), func(w workload) bool { return w == balance || w == reshard })
	if len(timed) > 0 {
		printMethod(opts, proxyCPU)
	}
	for _, work := range timed {
		if err := inLabs(work.name, func(l *lab) error { return l.compare(work) }); err != nil {
			return err
		}
	}
	if slices.Contains(opts.workloads, balance) {
		printBalanceMethod(opts)
		if err := inLabs(balance.name, (*lab).compareBalance); err != nil {
			return err
		}
	}
	if !slices.Contains(opts.workloads, reshard) {
		return nil
	}
	printReshardMethod(opts)
	return inLabs(reshard.name, (*lab).compareReshards)
}

func parseFlags() (opts options, err error) {
	protocolNames, workloadNames := names(dialects), names(workloads)
	flag.StringVar(&protocolNames, "protocol", protocolNames, "protocols to run, separated by commas")
	flag.StringVar(&workloadNames, "workload", workloadNames, "workloads to run, separated by commas")
	flag.IntVar(&opts.rounds, "rounds", 5, "turns that each proxy takes at each workload")
	flag.DurationVar(&opts.duration, "duration", time.Second, "length of one turn")
	flag.IntVar(&opts.connections, "connections", 50, "client connections")
	flag.IntVar(&opts.keys, "keys", 1_000_000, "keys in the largest reshard")
	flag.IntVar(&opts.minRate, "min-rate", 0, "hot_keys.min_rate, if not cacheproxy's default")
	flag.StringVar(&opts.binary, "binary", "", "a cacheproxy binary to measure, instead of building one")
	flag.Parse()

	if flag.NArg() > 0 {
		return opts, fmt.Errorf("unexpected argument %q", flag.Arg(0))
	}
	if opts.rounds < 1 || opts.connections < 1 || opts.duration <= 0 {
		return opts, errors.New("-rounds, -connections and -duration must be positive")
	}
	if opts.keys < 100 {
		return opts, errors.New("-keys must be at least 100")
	}
	if opts.binary != "" {
		if opts.binary, err = filepath.Abs(opts.binary); err != nil {
			return opts, err
		}
	}
	if opts.protocols, err = choose(dialects, protocolNames); err != nil {
		return opts, err
	}
	opts.workloads, err = choose(workloads, workloadNames)
	return opts, err
}

func names[T fmt.Stringer](all []T) string {
	list := make([]string, len(all))
	for i, item := range all {
		list[i] = item.String()
	}
	return strings.Join(list, ",")
}

func choose[T fmt.Stringer](all []T, list string) ([]T, error) {
	var chosen []T
	for name := range strings.SplitSeq(list, ",") {
		i := slices.IndexFunc(all, func(item T) bool { return item.String() == name })
		if i < 0 {
			return nil, fmt.Errorf("%q is not one of %s", name, names(all))
		}
		chosen = append(chosen, all[i])
	}
	return chosen, nil
}
