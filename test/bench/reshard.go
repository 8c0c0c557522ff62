//go:build linux

package main

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"time"
)

const (
	reshardValueSize = 100
	reshardServers   = 3
	// reshardLimit is far more than a move takes.
	reshardLimit = 30 * time.Minute

	reshardRow = "%-10s %9v %9v %8s %9s %11s %11s %12s %12s\n"
)

var movingKeys = ours{pool: "reshard: move"}.named("cacheproxy")

func printReshardHeading(opts options) {
	fmt.Printf("\nReshard: from %d backends to %d; values of %d bytes; one proxy, which also sweeps.\n",
		reshardServers, reshardServers+1, reshardValueSize)
	fmt.Printf("%d connections read (%d%%) and write random keys without pause, and check every reply.\n", opts.connections, readPercent)
	fmt.Printf("The time is from the edit until the proxy has settled, to within %v. RSS is the highest seen.\n\n", glance)
	fmt.Printf(reshardRow, "protocol", "keys", "moved", "seconds", "moved/s", "p99 µs rest", "p99 µs move", "RSS MiB rest", "RSS MiB move")
}

// compareReshards prints a row for each of three numbers of keys.
func (l *lab) compareReshards() error {
	for _, keys := range []int{l.keys / 100, l.keys / 10, l.keys} {
		if err := l.measureReshard(keys); err != nil {
			return fmt.Errorf("%d keys: %w", keys, err)
		}
	}
	return nil
}

func (l *lab) measureReshard(keys int) error {
	defer l.closeFrom(len(l.cleanups))
	backends, err := l.startBackends(reshardServers + 1)
	if err != nil {
		return err
	}
	proxy, err := l.launch(movingKeys, backends[:reshardServers], l.connections)
	if err != nil {
		return err
	}
	if _, err := proxy.load.run(everyKey(keys, l.writeOf), reshardLimit); err != nil {
		return err
	}
	random := rand.New(rand.NewPCG(1, 0))
	mix := func(b *batch) {
		if key := random.IntN(keys); random.IntN(100) < readPercent {
			l.readOf(b, key)
		} else {
			l.writeOf(b, key)
		}
	}
	start := time.Now()
	rest, err := proxy.watch(mix, func() (bool, error) { return time.Since(start) >= time.Second, nil })
	if err != nil {
		return err
	}

	before, err := proxy.settledRevision()
	if err != nil {
		return err
	}
	proxy.backends = backends
	if _, err := movingKeys.configure(l, proxy.site); err != nil {
		return err
	}
	start = time.Now()
	move, err := proxy.watch(mix, func() (bool, error) {
		revision, err := proxy.settledRevision()
		return revision > before, err
	})
	if err != nil {
		return err
	}
	seconds := time.Since(start).Seconds()

	moved, err := l.countKeys(backends[reshardServers])
	if err != nil {
		return err
	}
	if _, err := proxy.load.run(everyKey(keys, l.readOf), reshardLimit); err != nil {
		return fmt.Errorf("reading every key back: %w", err)
	}
	fmt.Printf(reshardRow, l.protocol, keys, moved, fmt.Sprintf("%.1f", seconds), fmt.Sprintf("%.0f", float64(moved)/seconds),
		fmt.Sprintf("%.0f", rest.p99), fmt.Sprintf("%.0f", move.p99), fmt.Sprintf("%.1f", rest.rss), fmt.Sprintf("%.1f", move.rss))
	return nil
}

func (l *lab) writeOf(b *batch, key int) { b.add(l.protocol.write(item(key, reshardValueSize))) }

func (l *lab) readOf(b *batch, key int) {
	b.add(l.protocol.readHead(1))
	b.add(l.protocol.readItem(item(key, reshardValueSize)))
	b.add(l.protocol.readTail)
}

func everyKey(keys int, request func(b *batch, key int)) source {
	key := 0
	return func(b *batch) {
		for end := min(key+balancePipeline, keys); key < end; key++ {
			request(b, key)
		}
	}
}

// watch sends load until it is over, and gives the p99 and the highest RSS.
func (s subject) watch(load source, over func() (bool, error)) (sample, error) {
	var latencies []time.Duration
	highest := 0
	for start, done := time.Now(), false; !done; {
		if time.Since(start) > reshardLimit {
			return sample{}, fmt.Errorf("not settled after %v", reshardLimit)
		}
		some, err := s.load.run(load, glance)
		if err != nil {
			return sample{}, err
		}
		used, err := usageOf(s.pid)
		if err != nil {
			return sample{}, err
		}
		latencies, highest = append(latencies, some...), max(highest, used.resident)
		if done, err = over(); err != nil {
			return sample{}, err
		}
	}
	slices.Sort(latencies)
	return sample{p99: microseconds(latencies[len(latencies)*99/100]), rss: mebibytes(highest)}, nil
}

// settledRevision is 0 while a change is under way.
func (s subject) settledRevision() (int64, error) {
	status, err := fetch[adminReply](s.site, "/v1/status")
	if status.Error != "" {
		return 0, fmt.Errorf("the edit was rejected: %s", status.Error)
	}
	if !status.Settled {
		return 0, err
	}
	return status.Revision, err
}

// countKeys asks a backend how many keys it holds.
func (l *lab) countKeys(addr string) (keys int, err error) {
	conn, err := net.DialTimeout("tcp", addr, patience)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := conn.Write([]byte(l.protocol.count.request)); err != nil {
		return 0, err
	}
	for lines := bufio.NewReader(conn); ; {
		line, err := lines.ReadString('\n')
		if err != nil {
			return 0, err
		}
		if _, err := fmt.Sscanf(line, l.protocol.count.reply, &keys); err == nil {
			return keys, nil
		}
	}
}
