package client_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/client"
)

// The fleet's etcd is at $ETCD, and its routing document has a Redis pool named sessions.
func Example_goRedis() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	member, err := client.Join(ctx, client.Config{
		Etcd:  client.Etcd{Endpoints: []string{os.Getenv("ETCD")}},
		Pools: []client.Pool{{Name: "sessions", Protocol: client.Redis}},
	})
	if err != nil {
		log.Print(err)
		return
	}
	defer member.Close()

	rdb := redis.NewClient(&redis.Options{Dialer: member.Dialer("sessions")})
	defer rdb.Close()

	fmt.Println(rdb.Set(ctx, "greeting", "hello", time.Hour).Result())
	fmt.Println(rdb.Get(ctx, "greeting").Result())
	// Output:
	// OK <nil>
	// hello <nil>
}

// The fleet's etcd is at $ETCD, and its routing document has a memcached pool named pages.
func Example_gomemcache() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	member, err := client.Join(ctx, client.Config{
		Etcd:  client.Etcd{Endpoints: []string{os.Getenv("ETCD")}},
		Pools: []client.Pool{{Name: "pages", Protocol: client.Memcached}},
	})
	if err != nil {
		log.Print(err)
		return
	}
	defer member.Close()

	mc := memcache.New("cacheproxy/pages") // any name with a slash, which is not looked up
	mc.DialContext = member.Dialer("pages")
	defer mc.Close()

	fmt.Println(mc.Set(&memcache.Item{Key: "home", Value: []byte("<h1>hello</h1>")}))
	if item, err := mc.Get("home"); err == nil {
		fmt.Printf("%s\n", item.Value)
	}
	// Output:
	// <nil>
	// <h1>hello</h1>
}

// One member serves several pools, and reports through the program's logger and registry.
func ExampleJoin() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	registry := prometheus.NewRegistry()
	member, err := client.Join(ctx, client.Config{
		Etcd: client.Etcd{Endpoints: []string{os.Getenv("ETCD")}},
		Pools: []client.Pool{
			{Name: "sessions", Protocol: client.Redis},
			{Name: "pages", Protocol: client.Memcached},
		},
		Zone:       "eu-west-1a",
		Logger:     slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
		Registerer: registry,
	})
	if err != nil {
		log.Print(err)
		return
	}
	fmt.Println(member.Ready())
	fmt.Println(member.Close())
	fmt.Println(member.Ready())
	// Output:
	// <nil>
	// <nil>
	// cacheproxy: use of closed network connection
}
