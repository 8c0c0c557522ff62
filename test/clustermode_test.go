package e2e

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"github.com/cacheproxy/cacheproxy/test/clients"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// scanNode returns the keys of one page, or of all from a cursor on.
func scanNode(c *testbed.RedisConn, cursor string, pages int) (next string, keys []string) {
	for more := true; more && pages != 0; more, pages = cursor != "0", pages-1 {
		page := c.Do("SCAN", cursor, "COUNT", "5").Items
		cursor = page[0].Text
		for _, key := range page[1].Items {
			keys = append(keys, key.Text)
		}
	}
	return cursor, keys
}

// wantEachKeyOnce asks every node of a map, as a Cluster's client does.
func wantEachKeyOnce(t *testing.T, nodes, want []string) {
	t.Helper()
	var scanned, matched []string
	size := 0
	for _, addr := range nodes {
		c := testbed.DialRedis(t, addr)
		_, keys := scanNode(c, "0", -1)
		count, _ := strconv.Atoi(c.Do("DBSIZE").Text)
		scanned, matched, size = append(scanned, keys...), append(matched, c.Keys()...), size+count
	}
	slices.Sort(scanned)
	if slices.Sort(matched); !slices.Equal(scanned, want) || !slices.Equal(matched, want) || size != len(want) {
		t.Fatalf("SCAN gave %q, KEYS %q and DBSIZE %d; want %q", scanned, matched, size, want)
	}
}

func TestStockGoClientsTakeAFleetForACluster(t *testing.T) {
	t.Parallel()
	clients.EachRedis(t, func(t *testing.T, describe clients.Describe) {
		fleet, ctx := clients.StartFleet(t, describe, 2), t.Context()
		keys, values := goClientValues()
		first := testbed.DialRedis(t, fleet.Addrs()[0])
		for key, value := range values {
			first.Want("OK", "SET", key, value)
		}

		// A proxy joins in the middle of a scan, and the client keeps its old map.
		oldMap := clients.Advertised(first)
		cursor, begun := scanNode(first, "0", 1)
		fleet.Join()
		_, rest := scanNode(first, cursor, -1)
		wantResult(slices.Sorted(slices.Values(append(begun, rest...))), nil)(t, keys)
		wantEachKeyOnce(t, oldMap, keys)
		wantEachKeyOnce(t, clients.Advertised(first), keys)

		goRedis := redis.NewClusterClient(&redis.ClusterOptions{Addrs: fleet.Addrs()[:1]})
		defer goRedis.Close()
		rue, err := rueidis.NewClient(rueidis.ClientOption{InitAddress: fleet.Addrs()[:1]})
		if err != nil {
			t.Fatal(err)
		}
		defer rue.Close()
		t.Run("go-redis", func(t *testing.T) { goRedisOnACluster(t, goRedis) })
		t.Run("rueidis", func(t *testing.T) { rueidisOnACluster(t, rue) })

		readAll := func() error {
			for _, key := range keys {
				if got, err := goRedis.Get(ctx, key).Result(); got != values[key] {
					return fmt.Errorf("go-redis read %q for %s: %w", got, key, err)
				}
				if got, err := rue.Do(ctx, rue.B().Get().Key(key).Build()).ToString(); got != values[key] {
					return fmt.Errorf("rueidis read %q for %s: %w", got, key, err)
				}
			}
			return nil
		}
		// The first is both the clients' seed and the one that lists the keys.
		// Clients that are busy meanwhile are sent on to the others, and fail no request.
		stopped, failure := make(chan struct{}), make(chan error)
		go func() {
			var err error
			for last := false; !last && err == nil; err = readAll() {
				select {
				case <-stopped:
					last = true
				default:
				}
			}
			failure <- err
		}()
		fleet.Stop(0, syscall.SIGTERM)
		close(stopped)
		wantResult(true, <-failure)(t, true)
		fleet.AwaitMap()
		wantEachKeyOnce(t, fleet.Addrs(), keys)

		fleet.Stop(0, syscall.SIGKILL)
		fleet.AwaitMap()
		testbed.Eventually(t, "the clients to carry on without one that was killed", func() bool { return readAll() == nil })
		wantEachKeyOnce(t, fleet.Addrs(), keys)
	})
}

func goRedisOnACluster(t *testing.T, c *redis.ClusterClient) {
	ctx := t.Context()
	keys, values := goClientValues()
	shards, err := c.ClusterShards(ctx).Result()
	wantResult(len(shards), err)(t, 3)
	wantResult(c.DBSize(ctx).Result())(t, int64(len(keys)))

	const library = "#!lua name=jobs\nredis.register_function('one', function() return 1 end)"
	var lock sync.Mutex
	var scanned []string
	err = c.ForEachMaster(ctx, func(ctx context.Context, node *redis.Client) error {
		for key := range node.Scan(ctx, 0, "", 7).Iterator().Vals(ctx) {
			lock.Lock()
			scanned = append(scanned, key)
			lock.Unlock()
		}
		return node.FunctionLoad(ctx, library).Err()
	})
	wantResult(slices.Sorted(slices.Values(scanned)), err)(t, keys)
	wantResult(c.FCall(ctx, "one", keys[:1]).Int())(t, 1)
	onEach := func(args ...any) error {
		return c.ForEachMaster(ctx, func(ctx context.Context, node *redis.Client) error { return node.Do(ctx, args...).Err() })
	}
	if onEach("FUNCTION", "LOAD", library+" -- other code") == nil {
		t.Error("a library was loaded over another of its name")
	}
	dump, err := c.FunctionDump(ctx).Result()
	wantResult(true, err)(t, true)
	for _, args := range [][]any{{"FUNCTION", "DELETE", "jobs"}, {"FUNCTION", "RESTORE", dump}, {"FLUSHALL"}} {
		wantResult(true, onEach(args...))(t, true)
	}
	wantResult(c.DBSize(ctx).Result())(t, 0)

	digest, err := c.ScriptLoad(ctx, goClientScript).Result()
	wantResult(len(digest), err)(t, 40)
	for _, key := range keys {
		counter := "{" + key + "}:visits"
		wantResult(c.EvalSha(ctx, digest, []string{counter}, 2).Int())(t, 2)
		_, err := c.TxPipelined(ctx, func(tx redis.Pipeliner) error {
			tx.Rename(ctx, counter, key)
			tx.Set(ctx, key, values[key], 0)
			return nil
		})
		wantResult(true, err)(t, true)
	}

	for _, channel := range keys[:6] {
		subscriber := c.SSubscribe(ctx, channel)
		_, err := subscriber.ReceiveTimeout(ctx, testbed.Patience)
		wantResult(true, err)(t, true)
		wantResult(c.SPublish(ctx, channel, "hello").Result())(t, 1)
		message, err := subscriber.ReceiveTimeout(ctx, testbed.Patience)
		wantResult(fmt.Sprint(message), err)(t, "Message<"+channel+": hello>")
		_ = subscriber.Close()
	}
}

func rueidisOnACluster(t *testing.T, c rueidis.Client) {
	ctx := t.Context()
	keys, values := goClientValues()
	wantResult(c.Mode(), nil)(t, rueidis.ClientModeCluster)
	wantResult(len(c.Nodes()), nil)(t, 3)
	var scanned []string
	for _, node := range c.Nodes() {
		scanner := rueidis.NewScanner(func(cursor uint64) (rueidis.ScanEntry, error) {
			return node.Do(ctx, node.B().Scan().Cursor(cursor).Build()).AsScanEntry()
		})
		scanned = slices.AppendSeq(scanned, scanner.Iter())
	}
	wantResult(slices.Sorted(slices.Values(scanned)), nil)(t, keys)

	cached, err := rueidis.MGetCache(c, ctx, time.Hour, keys)
	wantResult(len(cached), err)(t, len(keys))
	for key, message := range cached {
		wantResult(message.ToString())(t, values[key])
	}
	// The write comes through every node in turn, so mostly not through the reader's.
	for addr, node := range c.Nodes() {
		wantResult(node.Do(ctx, node.B().Set().Key(keys[0]).Value(addr).Build()).ToString())(t, "OK")
		testbed.Eventually(t, "an invalidation", func() bool {
			value, _ := c.DoCache(ctx, c.B().Get().Key(keys[0]).Cache(), time.Hour).ToString()
			return value == addr
		})
	}
	wantResult(c.Do(ctx, c.B().Set().Key(keys[0]).Value(values[keys[0]]).Build()).ToString())(t, "OK")

	received := make(chan string, 1)
	listening, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		_ = c.Receive(listening, c.B().Ssubscribe().Channel("news").Build(), func(m rueidis.PubSubMessage) { received <- m.Message })
	}()
	testbed.Eventually(t, "a subscriber", func() bool {
		heard, _ := c.Do(ctx, c.B().Spublish().Channel("news").Message("hello").Build()).AsInt64()
		return heard == 1
	})
	testbed.Eventually(t, "the message", func() bool { return len(received) == 1 })
}

// shapeOf keeps a reply's types and the names in its maps.
func shapeOf(r testbed.Reply) string {
	shape := string(r.Type)
	for i, item := range r.Items {
		if r.Type == '%' && i%2 == 0 {
			shape += item.Text
		}
		shape += "(" + shapeOf(item) + ")"
	}
	return shape
}

func TestALoneProxyAnswersAsAClusterOfOne(t *testing.T) {
	t.Parallel()
	node := testbed.Redis(t, "--cluster-enabled", "yes", "--cluster-port", strings.Split(testbed.FreeAddr(t), ":")[1], "--cluster-announce-ip", "127.0.0.1")
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing:   testbed.Routing(testbed.RedisPool("main", testbed.Redis(t).Addr)),
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: "cluster_mode: true, advertise: cache.example"}},
	})
	theirs, ours := testbed.DialRedis(t, node.Addr), testbed.DialRedis(t, proxy.Addr("main"))
	theirs.Want("OK", "CLUSTER", "ADDSLOTSRANGE", "0", "16383")
	for _, version := range []string{"2", "3"} {
		theirs.Do("HELLO", version)
		if hello := ours.Do("HELLO", version).String(); !strings.Contains(hello, "mode cluster") {
			t.Errorf("HELLO gave %s", hello)
		}
		for _, request := range []string{"CLUSTER KEYSLOT a", "cluster keyslot a{b}c", "CLUSTER KEYSLOT", "CLUSTER SLOTS x", "CLUSTER LINKS", "ASKING", "READONLY", "READWRITE", "CONFIG GET cluster-enabled", "INFO cluster"} {
			ours.Want(theirs.Do(strings.Fields(request)...).String(), strings.Fields(request)...)
		}
		for _, subcommand := range []string{"SLOTS", "NODES", "INFO", "MYID"} {
			if got, want := shapeOf(ours.Do("CLUSTER", subcommand)), shapeOf(theirs.Do("CLUSTER", subcommand)); got != want {
				t.Errorf("CLUSTER %s in RESP%s has the shape %s, want %s", subcommand, version, got, want)
			}
		}
	}
	_, port, _ := net.SplitHostPort(proxy.Addr("main"))
	id := ours.Do("CLUSTER", "MYID").Text
	ours.Want(fmt.Sprintf("[[0 16383 [cache.example %s %s []]]]", port, id), "CLUSTER", "SLOTS")
	ours.Want(fmt.Sprintf("txt:%s cache.example:%s@0 myself,master - 0 0 1 connected 0-16383\n", id, port), "CLUSTER", "NODES")
	ours.Want(fmt.Sprintf("[[slots [0 16383] nodes [[id %s port %s ip cache.example endpoint cache.example role master replication-offset 0 health online]]]]", id, port), "CLUSTER", "SHARDS")
	wantResult(ours.Info("redis_mode"), nil)(t, "cluster")
	requireErrorReply(t, ours.Do("CLUSTER", "RESET"), "not supported by this proxy")
}
