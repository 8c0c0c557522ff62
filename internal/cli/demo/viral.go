package demo

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/overview"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	viralKey   = "demo:viral"
	viralValue = "cat video"
	viralLimit = 20 * time.Second

	// At most 20,000 reads a second.
	viralBatch = 200
	viralPace  = 10 * time.Millisecond

	lineInterval = 400 * time.Millisecond
	evenSkew     = 1.25 // the busiest server over the mean
	evenLines    = 3
)

// Viral reads one key through a running demo and prints each server's share of
// the requests, until they are even or the time is up.
func Viral(ctx context.Context, redis, admin string, out io.Writer) error {
	if err := checkLoopback(redis, admin); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, viralLimit)
	defer cancel()
	err := watchViral(ctx, redis, admin, out)
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("the servers did not even out within %v", viralLimit)
	}
	return err
}

func checkLoopback(addrs ...string) error {
	for _, addr := range addrs {
		if parsed, err := netip.ParseAddrPort(addr); err != nil || !parsed.Addr().IsLoopback() {
			return fmt.Errorf("%q is not a loopback address and port, such as %s", addr, Defaults.Redis)
		}
	}
	return nil
}

func watchViral(ctx context.Context, redis, admin string, out io.Writer) error {
	before, err := serverRequests(ctx, admin)
	if err != nil {
		return err
	}
	var client pool.Client
	defer client.Close()
	proxy := target(protocol.Redis, redis)
	if err := expect(ctx, &client, proxy, "+OK\r\n", pool.Command("SET", viralKey, viralValue)); err != nil {
		return err
	}

	fmt.Fprintf(out, "Everyone reads %s. Each server's share of the requests:\n", viralKey)
	start := time.Now()
	for even := 0; even < evenLines; {
		if err := readViral(ctx, &client, proxy); err != nil {
			return err
		}
		now, err := serverRequests(ctx, admin)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "%4.1fs", time.Since(start).Seconds())
		if even++; printShares(out, before, now) > evenSkew {
			even = 0
		}
		before = now
	}
	fmt.Fprintln(out, "The proxy copied the key, and the servers evened out.")
	return nil
}

func readViral(ctx context.Context, client *pool.Client, proxy pool.Target) error {
	requests := slices.Repeat([]pool.Request{pool.Command("GET", viralKey)}, viralBatch)
	reply := fmt.Sprintf("$%d\r\n%s\r\n", len(viralValue), viralValue)
	pace := time.Tick(viralPace)
	for start := time.Now(); time.Since(start) < lineInterval; <-pace {
		if err := expect(ctx, client, proxy, reply, requests...); err != nil {
			return err
		}
	}
	return nil
}

// printShares returns the busiest server's requests over the mean.
func printShares(out io.Writer, before, now map[string]float64) float64 {
	const barWidth = 12
	var total, busiest float64
	for server := range now {
		total += now[server] - before[server]
	}
	for _, server := range slices.Sorted(maps.Keys(now)) {
		share := (now[server] - before[server]) / max(total, 1)
		busiest = max(busiest, share)
		fmt.Fprintf(out, "  %s %3.0f%% %-*s", server, 100*share, barWidth, strings.Repeat("#", max(0, int(share*barWidth+0.5))))
	}
	fmt.Fprintln(out)
	if total == 0 {
		return float64(len(now))
	}
	return busiest * float64(len(now))
}

// serverRequests returns how many requests each server of the Redis pool has had.
func serverRequests(ctx context.Context, admin string) (map[string]float64, error) {
	loads, err := overview.Scrape(ctx, admin)
	if err != nil {
		return nil, fmt.Errorf("metrics of %s: %w", admin, err)
	}
	requests := map[string]float64{}
	for name, load := range loads {
		if name.Pool == "main" {
			requests[name.Server] = load.Requests
		}
	}
	if len(requests) == 0 {
		return nil, fmt.Errorf("%s is not the admin address of a demo: it has no pool named main", admin)
	}
	return requests, nil
}
