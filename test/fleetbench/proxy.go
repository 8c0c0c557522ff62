package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/daemon/node"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

const (
	storedKeys   = 2000
	requestPause = 5 * time.Millisecond
)

// A realProxy is the one member with a data path. Its client increments counters in
// turn, a fifth of which move, so each reply shows whether the last was kept.
type realProxy struct {
	client *redis.Client
	counts [storedKeys]int64
}

// beProxy answers a first line of input once it is ready. After that, lines start and
// stop the traffic in turn, and a stop is answered with what that saw.
func beProxy() error {
	p, err := startProxy()
	if err != nil {
		return err
	}
	lines := bufio.NewScanner(os.Stdin)
	lines.Scan()
	fmt.Println(ownCPU())
	for lines.Scan() {
		stop := p.startTraffic(context.Background())
		fmt.Println()
		lines.Scan()
		seen := stop()
		fmt.Println(int64(seen.slowest), seen.failed, seen.wrong)
	}
	return nil
}

// startProxy returns one that lasts as long as the process.
func startProxy() (*realProxy, error) {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	cfg, err := config.Parse(fmt.Appendf(nil, "{threads: 1, etcd: {endpoints: [%q], lease_ttl: %v}, listeners: [{protocol: redis, address: %q, pool: %s}]}",
		*guestOf, *leaseTTL, socket.Addr(), poolName), ".")
	if err != nil {
		return nil, err
	}
	n, err := node.New(node.Options{Config: cfg, Keyring: cfg.NewKeyring(), Self: identity("proxy"), Applied: func(*plan.View) {}, Log: new(warnings).log()})
	if err != nil {
		return nil, err
	}
	n.Start()
	if err := await("the proxy", func() bool { return n.Ready() == nil }); err != nil {
		return nil, err
	}
	n.Proxy.Serve(socket, cfg.Listeners[0])
	p := &realProxy{client: redis.NewClient(&redis.Options{Addr: socket.Addr().String(), MaxRetries: -1, Protocol: 2})}
	var first traffic
	for key := range storedKeys {
		p.increment(context.Background(), key, &first)
	}
	if first.failed+first.wrong > 0 {
		return nil, errors.New("the proxy does not store keys")
	}
	return p, nil
}

type traffic struct {
	slowest       time.Duration
	failed, wrong int
}

func (p *realProxy) increment(ctx context.Context, key int, seen *traffic) {
	began := time.Now()
	count, err := p.client.Incr(ctx, "counter:"+strconv.Itoa(key)).Result()
	if seen.slowest = max(seen.slowest, time.Since(began)); err != nil {
		seen.failed++
		return
	}
	if count != p.counts[key]+1 {
		seen.wrong++
	}
	p.counts[key] = count
}

// startTraffic returns the function that ends it, and then checks every key.
func (p *realProxy) startTraffic(ctx context.Context) (stop func() traffic) {
	running, cancel := context.WithCancel(ctx)
	result := make(chan traffic)
	go func() {
		var seen traffic
		for key := 0; running.Err() == nil; key++ {
			p.increment(ctx, key%storedKeys, &seen)
			wakeup.Sleep(running, requestPause)
		}
		for key := range storedKeys {
			p.increment(ctx, key, &seen)
		}
		result <- seen
	}()
	return func() traffic { cancel(); return <-result }
}
