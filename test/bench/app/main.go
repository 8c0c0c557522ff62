// Command app is the application of the library study. It reads keys with go-redis or
// gomemcache, through a socket or as a member of the fleet.
//
// Each line of its input gives a number of callers and a duration. It answers with the
// number of requests, and their median and 99th percentile in nanoseconds.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/client"
)

const (
	keyCount  = 10_000
	valueSize = 100
	patience  = 30 * time.Second
	maxConns  = 1024
)

type cache struct {
	get func(key string) (string, error)
	set func(key, value string) error
}

func main() {
	protocol := flag.String("protocol", "", "redis or memcached")
	address := flag.String("address", "", "the host:port or socket path to connect to")
	etcd := flag.String("etcd", "", "the etcd of a fleet to join instead")
	flag.Parse()
	if (*address == "") == (*etcd == "") {
		log.Fatal("give either -address or -etcd")
	}
	if err := run(client.Protocol(*protocol), *address, *etcd); err != nil {
		log.Fatal(err)
	}
}

func run(protocol client.Protocol, address, etcd string) error {
	options := &redis.Options{Addr: address, PoolSize: maxConns, ReadTimeout: patience}
	if strings.HasPrefix(address, "/") {
		options.Network = "unix"
	}
	if etcd != "" {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		member, err := client.Join(ctx, client.Config{Etcd: client.Etcd{Endpoints: []string{etcd}}, Pools: []client.Pool{{Name: "main", Protocol: protocol}}})
		if err != nil {
			return err
		}
		defer member.Close()
		address, options.Dialer = "cacheproxy/main", member.Dialer("main")
	}
	if protocol == client.Redis {
		return serve(goRedis(redis.NewClient(options)))
	}
	mc := memcache.New(address)
	mc.DialContext, mc.MaxIdleConns, mc.Timeout = options.Dialer, maxConns, patience
	return serve(gomemcache(mc))
}

func goRedis(rdb *redis.Client) cache {
	ctx := context.Background()
	return cache{
		get: func(key string) (string, error) { return rdb.Get(ctx, key).Result() },
		set: func(key, value string) error { return rdb.Set(ctx, key, value, 0).Err() },
	}
}

func gomemcache(mc *memcache.Client) cache {
	return cache{
		get: func(key string) (string, error) {
			item, err := mc.Get(key)
			if err != nil {
				return "", err
			}
			return string(item.Value), nil
		},
		set: func(key, value string) error { return mc.Set(&memcache.Item{Key: key, Value: []byte(value)}) },
	}
}

func serve(c cache) error {
	keys, values := make([]string, keyCount), make([]string, keyCount)
	for i := range keys {
		keys[i], values[i] = fmt.Sprint("key:", i), fmt.Sprintf("%0*d", valueSize, i)
		if err := c.set(keys[i], values[i]); err != nil {
			return err
		}
	}
	for {
		var callers int
		var duration time.Duration
		if _, err := fmt.Scanln(&callers, &duration); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		var group errgroup.Group
		times, end := make([][]time.Duration, callers), time.Now().Add(duration)
		for caller := range callers {
			group.Go(func() error {
				for start := time.Now(); len(times[caller]) == 0 || start.Before(end); {
					i := rand.IntN(keyCount)
					if value, err := c.get(keys[i]); err != nil || value != values[i] {
						return errors.Join(fmt.Errorf("%s was read as %q", keys[i], value), err)
					}
					now := time.Now()
					times[caller], start = append(times[caller], now.Sub(start)), now
				}
				return nil
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		all := slices.Concat(times...)
		slices.Sort(all)
		fmt.Println(len(all), int64(all[len(all)/2]), int64(all[len(all)*99/100]))
	}
}
