//go:build linux

package main

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/test/rediscluster"
)

const hotPercent = 20

var (
	withoutSampling = ours{hotKeys: "mode: off"}.named("no sampling")
	withTLS         = ours{manners: manners{tls: true}}.named("TLS")
	withRESP3       = ours{manners: manners{resp3: true}}.named("RESP3")
	onSlots         = ours{pool: "placement: slots"}.named("slots")
	onCluster       = ours{cluster: true}.named("Cluster")
	// Pinned, because the key cools while the others take their turns.
	withHotKey = ours{hotKeys: "mode: copy, pinned: [" + keyName(0) + "]"}.named("copied hot key")
)

func printFeaturesHeading(options) {
	fmt.Printf("\nFeatures: the load of the CPU study. The ratio is over plain cacheproxy, but that of %q is over %q.\n", onCluster.name, onSlots.name)
	fmt.Printf("In %q, one key that is never written is in %d%% of the reads.\n\n", withHotKey.name, hotPercent)
	printCPUColumns()
}

func (l *lab) compareFeatures() error {
	for _, work := range basic(l.workloads) {
		if err := l.compareFeaturesAt(work); err != nil {
			return fmt.Errorf("%s: %w", work, err)
		}
	}
	return nil
}

func (l *lab) compareFeaturesAt(work workload) error {
	defer l.closeFrom(0)
	peers := []peer{cacheproxy, withoutSampling, withTLS}
	if l.protocol.name == "redis" {
		peers = append(peers, withRESP3, onSlots)
	}
	runners, err := l.prepareAll(peers, work)
	if err != nil {
		return err
	}
	yardsticks := slices.Repeat(runners[:1], len(runners))
	if l.protocol.name == "redis" {
		cluster, err := l.prepareCluster(work)
		if err != nil {
			return err
		}
		yardsticks, runners = append(yardsticks, runners[len(runners)-1]), append(runners, cluster)
	}
	hot, err := l.prepareHotKey(runners[0].backends, work)
	if err != nil {
		return err
	}
	yardsticks, runners = append(yardsticks, runners[0]), append(runners, hot)

	if err := l.race(runners, flatOut); err != nil {
		return err
	}
	for i, r := range runners {
		l.printCPU(r, yardsticks[i])
	}
	return nil
}

func (l *lab) prepareCluster(work workload) (*runner, error) {
	nodes, addrs := make([]rediscluster.Node, backendCount), make([]string, backendCount)
	for i := range nodes {
		addr, err := l.reserve()
		bus, busErr := l.reserve()
		if err := errors.Join(err, busErr); err != nil {
			return nil, err
		}
		nodes[i], addrs[i] = rediscluster.Node{Addr: addr, BusAddr: bus}, addr
		if _, err := l.start(nodes[i].Spec()); err != nil {
			return nil, err
		}
	}
	if err := rediscluster.Form(nodes, len(nodes)); err != nil {
		return nil, err
	}
	return l.prepare(onCluster, addrs, work)
}

// prepareHotKey keeps up the load until the key has copies.
func (l *lab) prepareHotKey(backends []string, work workload) (*runner, error) {
	work.hotPercent = hotPercent
	r, err := l.prepare(withHotKey, backends, work)
	for start := time.Now(); err == nil; {
		if hot, err := fetch[[]hotKey](r.site, "/v1/hotkeys"); err != nil || len(hot) > 0 && hot[0].Copies > 0 {
			return r, err
		}
		if time.Since(start) > patience {
			return nil, errors.New("the hot key got no copies")
		}
		_, err = r.load.run(r.script.mix(0), warmUp)
	}
	return nil, err
}
