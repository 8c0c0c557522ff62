// Command fleetbench measures the control plane of a large fleet. Each simulated
// proxy is the real member, leader and hot-key detector, with its own connection
// to a real etcd. Only the data path is missing: requests are made up, and a plan
// drains at once.
//
// All proxies share this process, so its CPU is part of every barrier. A real
// fleet does that work in parallel, and pays for a network instead.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/internal/config"
)

const (
	prefix, poolName = "/cacheproxy", "main"
	// patience bounds each wait for the fleet.
	patience = 2 * time.Minute
)

var (
	proxies  = flag.Int("proxies", 500, "proxies in the fleet")
	servers  = flag.Int("servers", 64, "servers in the routing document")
	rate     = flag.Int("rate", 400, "requests a second that each proxy sees")
	duration = flag.Duration("duration", 15*time.Second, "length of each phase")
	leaseTTL = flag.Duration("lease-ttl", 5*time.Second, "etcd.lease_ttl")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "fleetbench:", err)
		os.Exit(1)
	}
}

func run() error {
	if min(*proxies, *servers, *rate) < 1 || *duration < time.Second || *leaseTTL < 2*time.Second {
		return errors.New("-proxies, -servers and -rate must be at least 1, -duration 1s and -lease-ttl 2s")
	}
	etcd, err := startEtcd()
	if err != nil {
		return err
	}
	defer etcd.Stop()
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{etcd.Addr}, Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	b := &bench{etcdAddr: etcd.Addr, client: client, meter: startMeter(ctx, client)}
	revision, err := b.edit(ctx)
	if err != nil {
		return err
	}
	began := time.Now()
	for i := range *proxies {
		if err := b.fleet.join(ctx, i, config.Etcd{Endpoints: []string{etcd.Addr}, Prefix: prefix, LeaseTTL: *leaseTTL}); err != nil {
			return err
		}
	}
	if err := b.meter.awaitDrained(revision); err != nil {
		return err
	}
	fmt.Printf("%d proxies, started at once, agreed on a table of %d servers in %.1f s\n\n", *proxies, *servers, time.Since(began).Seconds())
	return b.measure(ctx)
}

func startEtcd() (*localserver.Server, error) {
	var addrs [2]string
	for i := range addrs {
		port, err := localserver.ReservePort()
		if err != nil {
			return nil, err
		}
		defer port.Release()
		addrs[i] = port.Addr
	}
	return localserver.Start(localserver.Etcd(addrs[0], addrs[1]))
}

type bench struct {
	etcdAddr string
	client   *clientv3.Client
	meter    *meter
	fleet    simulatedFleet
	edits    int
}

// edit puts a document that moves no key, and so costs one plan. Its placement
// needs no table, which this one process would build once for each proxy.
func (b *bench) edit(ctx context.Context) (revision int64, err error) {
	b.edits++
	document := fmt.Sprintf("pools:\n  %s:\n    protocol: redis\n    placement: jump\n    timeout: %dms\n    servers:\n", poolName, 1000+b.edits)
	for i := range *servers {
		document += fmt.Sprintf("      - {name: s%d, address: \"127.0.0.1:%d\"}\n", i, 1+i) // never dialled
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	response, err := b.client.Put(ctx, prefix+"/routing", document)
	if err != nil {
		return 0, err
	}
	return response.Header.Revision, nil
}

func (b *bench) measure(ctx context.Context) error {
	rest := func() error { time.Sleep(100 * time.Millisecond); return nil }
	editAndWait := func() error {
		revision, err := b.edit(ctx)
		if err != nil {
			return err
		}
		return b.meter.awaitDrained(revision)
	}
	out := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', tabwriter.AlignRight)
	defer out.Flush()
	fmt.Fprintln(out, "phase\twrites/s\treads/s\tplans\tbarrier p50\tmax\tcopied keys\tetcd cores\tfleet cores\twarnings\t")
	for _, phase := range []struct {
		name    string
		traffic traffic
		step    func() error
	}{
		{"idle", noTraffic, rest},
		{"edits, back to back", noTraffic, editAndWait},
		{"steady load", evenTraffic, rest},
		{"keys turn hot", hotTraffic, rest},
		{"keys stay hot", hotTraffic, rest},
		{"edits with hot keys", hotTraffic, editAndWait},
	} {
		b.fleet.traffic.Store(int32(phase.traffic))
		b.meter.take()
		before, err := b.spent()
		for err == nil && time.Since(before.at) < *duration {
			err = phase.step()
		}
		after, spentErr := b.spent()
		if err = errors.Join(err, spentErr); err != nil {
			return fmt.Errorf("%s: %w", phase.name, err)
		}
		seen, seconds := b.meter.take(), after.at.Sub(before.at).Seconds()
		median, longest := "-", "-"
		if slices.Sort(seen.barriers); len(seen.barriers) > 0 {
			median = seen.barriers[len(seen.barriers)/2].Round(time.Millisecond).String()
			longest = slices.Max(seen.barriers).Round(time.Millisecond).String()
		}
		fmt.Fprintf(out, "%s\t%.1f\t%.0f\t%d\t%s\t%s\t%d\t%.2f\t%.2f\t%d\t\n", phase.name, float64(seen.writes)/seconds,
			(after.reads-before.reads)/seconds, seen.plans, median, longest, seen.copiedKeys,
			(after.etcdCPU-before.etcdCPU)/seconds, (after.ownCPU-before.ownCPU)/seconds, b.fleet.warnings.Swap(0))
	}
	return nil
}
