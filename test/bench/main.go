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
	studies     []study
	workloads   []workload
	rounds      int
	duration    time.Duration
	connections int
	keys        int
	minRate     int
	chart       string

	// Paths of programs.
	binary, predixy, memcachedProxy string
	baselines                       []string
}

// A study answers one question, for one protocol at a time.
type study struct {
	name    string
	heading func(options)
	run     func(*lab) error
}

func (s study) String() string { return s.name }

var studies = []study{
	{"cpu", printCPUHeading, (*lab).compareCPU},
	{"features", printFeaturesHeading, (*lab).compareFeatures},
	{"replication", printReplicationHeading, (*lab).compareReplication},
	{"binary", printBinaryHeading, (*lab).compareBinary},
	{"latency", printLatencyHeading, (*lab).compareLatency},
	{"library", printLibraryHeading, (*lab).compareLibrary},
	{"memory", printMemoryHeading, (*lab).compareMemory},
	{"light", printLightHeading, (*lab).compareLight},
	{"idle", printIdleHeading, (*lab).compareIdle},
	{"scale", printScaleHeading, (*lab).compareScales},
	{"balance", printBalanceHeading, (*lab).compareBalance},
	{"shards", printShardsHeading, (*lab).compareShards},
	{"reshard", printReshardHeading, (*lab).compareReshards},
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
	fmt.Printf("The proxy runs on CPU %d and all else off it.\n", proxyCPU)
	fmt.Printf("Figures are medians (quartiles) of %d interleaved rounds of %v, and ratios are taken within a round.\n", opts.rounds, opts.duration)
	bars := &chart{}
	for _, s := range opts.studies {
		s.heading(opts)
		for _, protocol := range opts.protocols {
			lab := &lab{options: opts, dir: dir, proxyCPU: proxyCPU, protocol: protocol, bars: bars}
			err := s.run(lab)
			lab.closeFrom(0)
			if err != nil {
				return fmt.Errorf("%s, %s: %w", s, protocol, err)
			}
		}
	}
	if opts.chart == "" {
		return nil
	}
	return os.WriteFile(opts.chart, bars.svg(), 0o644)
}

func parseFlags() (opts options, err error) {
	protocolNames, studyNames, workloadNames := names(dialects), names(studies), names(workloads)
	flag.StringVar(&protocolNames, "protocol", protocolNames, "protocols to run, separated by commas")
	flag.StringVar(&studyNames, "study", studyNames, "studies to run, separated by commas")
	flag.StringVar(&workloadNames, "workload", workloadNames, "workloads of the cpu, features, binary and shards studies, separated by commas")
	flag.IntVar(&opts.rounds, "rounds", 11, "turns that each proxy takes")
	flag.DurationVar(&opts.duration, "duration", 250*time.Millisecond, "length of one turn")
	flag.IntVar(&opts.connections, "connections", 50, "client connections")
	flag.IntVar(&opts.keys, "keys", 1_000_000, "keys in the largest reshard")
	flag.IntVar(&opts.minRate, "min-rate", 0, "hot_keys.min_rate in the balance study; 0 for the default")
	flag.StringVar(&opts.chart, "chart", "", "an SVG file to draw the cpu study in")
	absolute := func(path *string) func(string) error {
		return func(given string) (err error) {
			*path, err = filepath.Abs(given)
			return err
		}
	}
	flag.Func("binary", "a cacheproxy to measure, instead of building one", absolute(&opts.binary))
	flag.Func("baseline", "another cacheproxy to compare with; may be repeated", func(given string) error {
		opts.baselines = append(opts.baselines, "")
		return absolute(&opts.baselines[len(opts.baselines)-1])(given)
	})
	flag.Func("predixy", "a Predixy to compare with", absolute(&opts.predixy))
	flag.Func("memcached-proxy", "a memcached built with its proxy, to compare with", absolute(&opts.memcachedProxy))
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
	var errs [3]error
	opts.protocols, errs[0] = choose(dialects, protocolNames)
	opts.studies, errs[1] = choose(studies, studyNames)
	opts.workloads, errs[2] = choose(workloads, workloadNames)
	return opts, errors.Join(errs[:]...)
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
